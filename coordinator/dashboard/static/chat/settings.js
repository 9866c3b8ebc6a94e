// A conversation's settings, behind two buttons of the top bar.

import { h } from "../lib/dom.js";
import { iconButton } from "../lib/widgets.js";
import { change } from "./store.js";

// What has been typed into the number fields, which need not be a number yet.
let typed = {};

const popover = (id, symbol, label, ...fields) => [
  iconButton(symbol, label, null, { popovertarget: id }),
  h("div", { id, class: "card settings", popover: "auto", onbeforetoggle: () => (typed = {}) }, fields),
];

export function settings(conversation) {
  const text = (name) => ({
    dir: "auto", value: conversation[name],
    oninput: ({ target }) => change(conversation, { [name]: target.value }),
  });
  return [
    ...popover("instructions", "note", "Title and instructions",
      h("label", {}, "Title", h("input", text("title"))),
      h("label", {}, "Instructions",
        h("textarea", { rows: 5, placeholder: "Sent as the system message", ...text("instructions") }))),
    ...popover("sampling", "sliders", "Generation settings",
      numberField(conversation, "temperature", "Temperature", "A number from 0 to 2", { min: 0, max: 2, step: "any" }),
      numberField(conversation, "max_tokens", "Token limit", "A whole number from 1", { min: 1, max: 2 ** 31 })),
  ];
}

function numberField(conversation, name, label, rule, limits) {
  function oninput({ target: { value, validity } }) {
    typed[name] = { value, wrong: !validity.valid };
    change(conversation, { [name]: value && validity.valid ? Number(value) : null });
  }
  const { value = String(conversation[name] ?? ""), wrong = false } = typed[name] ?? {};
  return h("div", {},
    h("label", {}, label,
      h("input", {
        type: "number", placeholder: "The model’s default", ...limits, value, oninput,
        "aria-invalid": wrong, "aria-describedby": `${name}-rule`,
      })),
    h("small", { id: `${name}-rule` }, wrong ? `${rule} is needed. Until then, the model’s default is used.` : `${rule}.`));
}
