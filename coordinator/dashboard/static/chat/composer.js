import { h } from "../lib/dom.js";
import { focusNext, isTouchScreen } from "../lib/focus.js";
import { iconButton } from "../lib/widgets.js";
import { send } from "./actions.js";
import { contextMeter } from "./context.js";
import { controls } from "./controls.js";
import { dropDraft } from "./drafts.js";
import { Editor } from "./editor.js";
import { blank, isStored } from "./store.js";
import { isRunning, runningReply, stop } from "./turn.js";

const draftId = (conversation) => (conversation === blank ? "new" : conversation.id);

export const composerEditor = (conversation) => new Editor(draftId(conversation));

export function composer(conversation, branch, model) {
  const { id } = conversation;
  const editor = composerEditor(conversation);
  // Not left on the button, where the next Enter would do its other job.
  const backToField = () => isTouchScreen() || focusNext("#message");
  function onsubmit(event) {
    event.preventDefault();
    if (!model || isRunning(id) || editor.isEmpty) return;
    const { draft } = editor;
    const source = draftId(conversation);
    event.target.elements.message.value = "";
    backToField();
    send(conversation, model, draft);
    dropDraft(source, isStored(id));
  }
  // Counting a reply as it streams would cost a layout in each frame.
  const counted = branch.filter((message) => message !== runningReply(id));
  const absent = `No node has ${conversation.model} now. Choose another model, or wait for it.`;
  return h("form", { class: "composer", onsubmit },
    editor.attachments(model),
    editor.field({
      id: "message", "aria-label": "Message", placeholder: model ? `Message ${model.id}` : absent,
      created: (field) => isTouchScreen() || field.focus(),
    }),
    h("footer", {},
      editor.attachButton(),
      model && controls(conversation, model),
      model && contextMeter(conversation, counted, editor.draft, model),
      isRunning(id)
        ? iconButton("stop", "Stop", () => [stop(id), backToField()], { class: "primary" })
        : iconButton("send", "Send", ({ currentTarget }) => currentTarget.form.requestSubmit(),
          { class: "primary", "aria-disabled": !model || editor.isEmpty })));
}
