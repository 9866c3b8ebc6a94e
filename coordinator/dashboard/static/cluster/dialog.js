// One modal question at a time. The browser keeps the focus in it, and returns it afterwards.

import { h, redraw } from "../lib/dom.js";
import { focusNext } from "../lib/focus.js";
import { toast } from "../lib/toasts.js";
import { problem } from "../lib/widgets.js";

let question = null;

addEventListener("hashchange", () => question && dismiss(question));

/**
 * Resolves to what `submit` gives, or to false if the question is dismissed.
 * If `submit` throws, the dialog stays and shows why. `body` is a view.
 */
export function ask({ title, body, action, danger = false, submit = () => true }) {
  if (question) return false;
  redraw();
  return new Promise((resolve) => {
    question = { title, body, action, danger, submit, resolve, error: "", busy: false, element: null };
  });
}

export function dialog() {
  const asked = question;
  if (!asked) return null;
  const { title, body, action, danger, error, busy } = asked;
  return h("dialog", {
    key: asked, class: "card ask", "aria-labelledby": "ask-title",
    created: (element) => (asked.element = element).showModal(),
    onclose: () => dismiss(asked),
  },
  h("form", { onsubmit: (event) => accept(asked, event) },
    h("h2", { id: "ask-title" }, title),
    body(),
    error && problem(error),
    // The harmless button comes first, and so takes the focus: a second Enter must not agree.
    h("footer", {},
      h("button", { type: "button", onclick: () => dismiss(asked) }, "Cancel"),
      h("button", { class: danger ? "danger" : "primary", "aria-disabled": busy }, action))));
}

async function accept(asked, event) {
  event.preventDefault();
  if (asked.busy) return;
  Object.assign(asked, { busy: true, error: "" });
  try {
    asked.resolve(await asked.submit());
    close(asked);
  } catch (error) {
    asked.error = error.message;
    if (question !== asked) abandon(asked);
  }
  asked.busy = false;
}

/** What was already sent still gets its answer, which may hold a key that is shown only once. */
function dismiss(asked) {
  if (!asked.busy) asked.resolve(false);
  close(asked);
}

function abandon({ error, resolve }) {
  toast(error);
  resolve(false);
}

function close(asked) {
  if (question !== asked) return;
  question = null;
  asked.element?.close();
  // The button that opened it may be gone.
  if (document.activeElement.matches("body, dialog *")) focusNext(".page");
  redraw();
}
