import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { toast } from "../lib/toasts.js";
import { refresh } from "./state.js";

const underway = new Set();

/** A button that posts to the coordinator, and waits visibly until the effect shows. */
export function orderButton(text, label, path, body = {}) {
  const key = JSON.stringify([path, body]);
  async function onclick() {
    if (underway.has(key)) return;
    underway.add(key);
    await call(path, { body }).catch((error) => toast(error.message));
    await refresh();
    underway.delete(key);
  }
  // Not `disabled`, which would drop the keyboard's focus.
  return h("button", { class: "small", "aria-label": label, "aria-disabled": underway.has(key), onclick }, text);
}

export function nodeOrder(node, text, model) {
  const path = `api/nodes/${encodeURIComponent(node.name)}/${text.toLowerCase()}`;
  return orderButton(text, `${text} ${model ? `${model} on ` : ""}${node.name}`, path, { model });
}
