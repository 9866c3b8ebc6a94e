// The parts with which a draft is written, as a new message or as an edit.

import { h } from "../lib/dom.js";
import { isTouchScreen } from "../lib/focus.js";
import { iconButton } from "../lib/widgets.js";
import { attachmentList, isImage, readAttachment } from "./attachments.js";
import { draftOf, keepDraft } from "./drafts.js";

const EMPTY = { content: "", attachments: [] };

export class Editor {
  #id;

  constructor(id) {
    this.#id = id;
  }

  get draft() {
    return draftOf(this.#id) ?? EMPTY;
  }

  get isEmpty() {
    return !this.draft.content.trim() && !this.draft.attachments.length;
  }

  async attach(files) {
    for (const file of [...files]) {
      const attachment = await readAttachment(file, this.draft.attachments);
      if (attachment) keepDraft(this.#id, { attachments: [...this.draft.attachments, attachment] });
    }
  }

  /** Enter submits the field's form. A touch keyboard has no Shift+Enter, so there it breaks the line. */
  field(attrs) {
    function onkeydown(event) {
      // Enter also confirms a word in an input method, which Safari reports only by this code.
      if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
      if (event.shiftKey || (isTouchScreen() && !event.ctrlKey && !event.metaKey)) return;
      event.preventDefault();
      if (!event.repeat) event.target.form.requestSubmit();
    }
    const oninput = ({ target }) => keepDraft(this.#id, { content: target.value });
    const { content } = this.draft;
    // The copy in data-text gives the field its height.
    return h("div", { class: "field", "data-text": content },
      h("textarea", { rows: 1, dir: "auto", value: content, onkeydown, oninput, ...attrs }));
  }

  attachments(model) {
    const { attachments } = this.draft;
    const remove = (removed) =>
      keepDraft(this.#id, { attachments: attachments.filter((each) => each !== removed) });
    const unseen = model && !model.capabilities.vision && attachments.some(isImage);
    return attachments.length > 0 && h("div", { class: "attached" },
      attachmentList(attachments, remove),
      unseen && h("p", { class: "status warn" }, `${model.id} reads only text. Choose a model that can see.`));
  }

  attachButton() {
    const onchange = async ({ target }) => {
      await this.attach(target.files);
      target.value = "";
    };
    return [
      iconButton("attach", "Attach files", ({ currentTarget }) => currentTarget.nextSibling.click()),
      h("input", { type: "file", multiple: true, hidden: true, onchange }),
    ];
  }

  /** Attributes for an element that takes pasted and dropped files. */
  dropZone() {
    const take = (event, { files }) => {
      if (!files.length || event.defaultPrevented) return;
      event.preventDefault();
      return this.attach(files);
    };
    // An office program copies a picture of the selection along with its text.
    const isRichText = ({ types }) => types.includes("text/plain") && types.includes("text/html");
    return {
      onpaste: (event) => isRichText(event.clipboardData) || take(event, event.clipboardData),
      ondrop: (event) => take(event, event.dataTransfer),
    };
  }
}
