import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { toast } from "../lib/toasts.js";
import { refresh } from "./state.js";

const pending = new Set();

/**
 * A button that posts to the coordinator, and waits visibly until the effect shows.
 * It is `busy` while another has asked the same. `confirm` resolves to whether to go on.
 */
export function commandButton(text, label, { path, body = {}, busy = false, confirm = () => true }) {
  const key = JSON.stringify([path, body]);
  async function onclick() {
    if (pending.has(key)) return;
    pending.add(key);
    try {
      if (await confirm()) await call(path, { body });
    } catch (error) {
      toast(error.message);
    }
    await refresh();
    pending.delete(key);
  }
  // Not `disabled`, which would drop the keyboard's focus.
  return h("button", { class: "small", "aria-label": label, "aria-disabled": busy || pending.has(key), onclick }, text);
}

export const nodePath = (node, verb) => `api/nodes/${encodeURIComponent(node.name)}/${verb}`;
