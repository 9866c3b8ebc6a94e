import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { toast } from "../lib/toasts.js";
import { refresh } from "./state.js";

const pending = new Set();

/** A button that posts to the coordinator, and waits visibly until the effect shows. */
export function commandButton(text, label, path, body = {}) {
  const key = JSON.stringify([path, body]);
  async function onclick() {
    if (pending.has(key)) return;
    pending.add(key);
    await call(path, { body }).catch((error) => toast(error.message));
    await refresh();
    pending.delete(key);
  }
  // Not `disabled`, which would drop the keyboard's focus.
  return h("button", { class: "small", "aria-label": label, "aria-disabled": pending.has(key), onclick }, text);
}

export function nodeCommand(node, text, model) {
  const path = `api/nodes/${encodeURIComponent(node.name)}/${text.toLowerCase()}`;
  return commandButton(text, `${text} ${model ? `${model} on ` : ""}${node.name}`, path, { model });
}
