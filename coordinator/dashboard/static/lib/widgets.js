import { h } from "./dom.js";
import { hostOf } from "./format.js";
import { icon } from "./icons.js";
import { toast } from "./toasts.js";

export const iconButton = (name, label, onclick, attrs) =>
  h("button", { type: "button", class: "quiet", title: label, "aria-label": label, onclick, ...attrs },
    icon(name));

/** `text` is a function, since the text may be long and is seldom copied. */
export function copyButton(label, text) {
  async function onclick({ currentTarget: button }) {
    if (!(await copy(text()))) return toast("This browser did not allow copying.");
    button.focus();
    button.dataset.copied = "";
    setTimeout(() => delete button.dataset.copied, 1500);
  }
  return h("button", { type: "button", class: "quiet copy", title: label, "aria-label": label, onclick },
    icon("copy"), icon("check"));
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page on a plain-HTTP LAN address has no clipboard API.
    const field = Object.assign(document.createElement("textarea"), { value: text });
    field.className = "unseen";
    document.body.append(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    return copied;
  }
}

export const command = (text, shown = text) =>
  h("div", { class: "command" }, h("code", {}, shown), copyButton("Copy command", () => text));

export const externalLink = (url, attrs, ...children) =>
  h("a", { href: hostOf(url) && url, target: "_blank", rel: "noreferrer", ...attrs }, ...children);

export const toggle = (label, on, onclick) =>
  h("button", { type: "button", class: "toggle", role: "switch", "aria-checked": on, onclick },
    h("span", { class: "track" }), label);

/** The coordinator's messages put commands between backticks. */
export const withCode = (message) =>
  message.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));

export const problem = (message) =>
  h("div", { class: "problem", role: "alert" }, icon("alert"), h("p", {}, withCode(message)));
