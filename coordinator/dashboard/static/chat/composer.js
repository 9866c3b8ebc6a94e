import { h } from "../lib/dom.js";
import { iconButton } from "../lib/widgets.js";
import { controls } from "./controls.js";
import { isRunning, stop } from "./turn.js";

const drafts = new Map();

export function composer(conversation, model, send) {
  const { id } = conversation;
  const running = isRunning(id);
  const draft = drafts.get(id) ?? "";
  function submit(event) {
    event.preventDefault();
    const text = drafts.get(id);
    if (!model || isRunning(id) || !text?.trim()) return;
    drafts.delete(id);
    document.getElementById("message").value = "";
    send(text);
  }
  const onkeydown = (event) => {
    // Enter also confirms a word in an input method, which Safari reports only by this code.
    const composing = event.isComposing || event.keyCode === 229;
    if (event.key === "Enter" && !event.shiftKey && !composing) submit(event);
  };
  const absent = `No node has ${conversation.model} now. Choose another model, or wait for it.`;
  return h("form", { class: "composer", onsubmit: submit },
    // The copy in data-text gives the field its height.
    h("div", { class: "field", "data-text": draft },
      h("textarea", {
        id: "message", rows: 1, "aria-label": "Message", value: draft, onkeydown,
        placeholder: model ? `Message ${model.id}` : absent,
        oninput: ({ target }) => drafts.set(id, target.value),
        created: (field) => matchMedia("(pointer: coarse)").matches || field.focus(),
      })),
    model && controls(conversation, model),
    running
      ? iconButton("stop", "Stop", () => stop(id), { class: "primary" })
      : iconButton("send", "Send", submit, { class: "primary", disabled: !model || !draft.trim() }));
}
