import { h, redraw } from "./dom.js";

const SHOWN_MS = 10_000;
const shown = new Map(); // oldest first
let count = 0;

/** `undo`, if given, becomes a button. Undos of one `subject` only work newest first. */
export function toast(message, undo, subject) {
  const key = undo ? `undo ${count++}` : message;
  clearTimeout(shown.get(key)?.timer);
  shown.set(key, { message, undo, subject });
  expire(key);
  redraw();
}

/** Returns whether there was anything to undo. */
export function undoLatest() {
  const key = [...shown.keys()].findLast((each) => shown.get(each).undo);
  if (key) undoThrough(key);
  return Boolean(key);
}

function undoThrough(key) {
  const entries = [...shown];
  const later = entries.slice(entries.findIndex(([each]) => each === key));
  const { subject } = shown.get(key);
  for (const [each, entry] of later.reverse()) {
    if (each !== key && !(subject && entry.subject === subject)) continue;
    dismiss(each);
    entry.undo();
  }
}

function expire(key) {
  const inUse = () => document.querySelector(".toasts:focus-within");
  shown.get(key).timer = setTimeout(() => (inUse() ? expire(key) : dismiss(key)), SHOWN_MS);
}

function dismiss(key) {
  clearTimeout(shown.get(key)?.timer);
  shown.delete(key);
  redraw();
}

export const toasts = () =>
  h("div", { class: "toasts", role: "status" },
    [...shown].map(([key, { message, undo }]) =>
      h("div", { class: "toast", key },
        h("span", { dir: "auto" }, message),
        undo && h("button", { onclick: () => undoThrough(key) }, "Undo"))));
