import { h, redraw } from "./dom.js";

const SHOWN_MS = 10_000;
const shown = new Map();

/** `undo`, if given, becomes a button. */
export function toast(message, undo) {
  clearTimeout(shown.get(message)?.timer);
  shown.set(message, { undo, timer: setTimeout(() => dismiss(message), SHOWN_MS) });
  redraw();
}

function dismiss(message) {
  clearTimeout(shown.get(message)?.timer);
  shown.delete(message);
  redraw();
}

export const toasts = () =>
  h("div", { class: "toasts", role: "status" },
    [...shown].map(([message, { undo }]) =>
      h("div", { class: "toast", key: message },
        h("span", { dir: "auto" }, message),
        undo && h("button", { onclick: () => [dismiss(message), undo()] }, "Undo"))));
