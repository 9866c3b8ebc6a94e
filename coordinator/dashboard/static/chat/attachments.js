// A message's files, each a `name` and a Blob as `data`. The coordinator decides what a file is.

import { h } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { toast } from "../lib/toasts.js";
import { iconButton } from "../lib/widgets.js";

/** As base64, this leaves some of a request's 32 MiB for the text. */
export const MAX_BYTES = 24e6;

export const isImage = ({ data }) => /^image\/(png|jpeg|webp|gif)$/.test(data.type);

export const sizeOf = (attachments) => attachments.reduce((total, { data }) => total + data.size, 0);

/** `attached` are the message's files so far. Returns null after saying why not. */
export async function readAttachment(file, attached) {
  const refuse = (why) => (toast(`${file.name} was not attached: ${why}`), null);
  if (!file.size) return refuse("it is empty, or a folder.");
  if (sizeOf(attached) + file.size > MAX_BYTES) {
    return refuse(`a message’s files may take ${bytes(MAX_BYTES)} in all. Choose a smaller one.`);
  }
  try {
    // A copy, since a File stops working once it changes on disk.
    return { name: file.name, data: new Blob([await file.arrayBuffer()], { type: file.type }) };
  } catch {
    return refuse("it cannot be read. If it is a folder, choose the files in it.");
  }
}

/** `remove`, if given, becomes a button on each. */
export const attachmentList = (attachments, remove) =>
  attachments.length > 0 && h("ul", { class: "attachments", "aria-label": "Attachments" },
    attachments.map((attachment) =>
      h("li", { key: attachment.data, title: attachment.name },
        isImage(attachment) ? preview(attachment) : icon("page"),
        h("span", { class: "clipped", dir: "auto" }, attachment.name),
        h("small", {}, bytes(attachment.data.size)),
        remove && iconButton("close", `Remove ${attachment.name}`, () => remove(attachment)))));

function preview({ data }) {
  function created(image) {
    image.src = URL.createObjectURL(data);
    image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
  }
  return h("img", { alt: "", created });
}
