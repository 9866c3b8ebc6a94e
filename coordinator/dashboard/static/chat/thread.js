// The messages of the branch that is shown, each with its versions and its buttons.

import { h } from "../lib/dom.js";
import { focusNext } from "../lib/focus.js";
import { copyButton, iconButton } from "../lib/widgets.js";
import { ask, edit, remove, retry, retryErrors } from "./actions.js";
import { attachmentList } from "./attachments.js";
import { childrenByParent } from "./branches.js";
import { contentOf, visitsOf } from "./conversation.js";
import { draftOf, dropDraft, keepDraft } from "./drafts.js";
import { Editor } from "./editor.js";
import { follow, toEnd } from "./follow.js";
import { replyView } from "./reply.js";
import { portableAnswer } from "./sources.js";
import { change } from "./store.js";
import { isRunning, runningReply } from "./turn.js";

const editId = (conversation, message) => `${conversation.id}.${message.id}`;
const buttonOf = (message, label) => `[data-message="${message.id}"] [aria-label="${label}"]`;

export function thread(conversation, branch, model) {
  const versions = childrenByParent(conversation.messages);
  const visits = () => visitsOf(branch);
  const view = (message, index) => {
    const place = { conversation, model, message, before: branch[index - 1], after: branch[index + 1] };
    return h("div", { key: message.id, "data-message": message.id },
      draftOf(editId(conversation, message))
        ? editForm(place)
        : messageView(place, versions.get(message.parent), visits));
  };
  const jump = () => toEnd(document.querySelector(".scroller"));
  return h("div", { class: "thread", key: "thread" },
    h("div", { class: "scroller", tabindex: 0, role: "log", "aria-label": "Conversation", created: follow },
      h("div", { class: "messages" }, branch.map(view))),
    iconButton("down", "Go to the end", () => [jump(), focusNext(".scroller")], { class: "to-end" }));
}

function messageView(place, versions, visits) {
  const { conversation, message } = place;
  if (message.role === "user") {
    return h("section", { class: "asked" },
      attachmentList(message.attachments ?? []),
      message.content && h("div", { class: "question", dir: "auto" }, message.content),
      h("footer", {}, versionPicker(place, versions), buttons(place, () => message.content)));
  }
  const running = message === runningReply(conversation.id);
  return replyView(message, {
    running, visits, retryError: retryErrors.get(message),
    buttons: [versionPicker(place, versions), ...(running ? [] : buttons(place, () => portableAnswer(message, visits())))],
  });
}

function versionPicker({ conversation, message }, versions) {
  const index = versions.indexOf(message);
  function step(name, label, version) {
    const onclick = () => [change(conversation, { current: version.id }), focusNext(buttonOf(version, label))];
    return iconButton(name, label, onclick, { "aria-disabled": !version, "data-repeatable": true, "data-unfolds": true });
  }
  return versions.length > 1 && h("div", { class: "versions", role: "group", "aria-label": "Versions" },
    step("back", "Previous version", versions[index - 1]),
    `${index + 1} / ${versions.length}`,
    step("chevron", "Next version", versions[index + 1]));
}

function buttons({ conversation, model, message, before, after }, copied) {
  const isReply = message.role === "assistant";
  const noun = isReply ? "reply" : "message";
  const content = contentOf(message);
  const busy = isRunning(conversation.id);
  const again = isReply
    ? before?.role === "user" && (() => retry(conversation, model, before, message))
    : after?.role !== "assistant" && (() => ask(conversation, model, message));
  function beginEdit() {
    keepDraft(editId(conversation, message), { content, attachments: message.attachments ?? [] });
    focusNext(buttonOf(message, "Edited text"));
  }
  // A second press may come before the redraw that disables the button.
  const whenIdle = (action) => () => isRunning(conversation.id) || action();
  return [
    content && copyButton(`Copy ${noun}`, copied),
    (content || !isReply) && iconButton("edit", `Edit ${noun}`, beginEdit, { "data-unfolds": true }),
    again && iconButton("retry", "Retry", whenIdle(again), { "aria-disabled": busy || !model }),
    iconButton("trash", `Delete ${noun}`, () => remove(conversation, message)),
  ];
}

function editForm({ conversation, model, message }) {
  const id = editId(conversation, message);
  const editor = new Editor(id);
  const isQuestion = message.role === "user";
  const editButton = (shown) => buttonOf(shown, isQuestion ? "Edit message" : "Edit reply");
  const refused = () => editor.isEmpty || (isQuestion && isRunning(conversation.id));
  function close(shown) {
    dropDraft(id);
    focusNext(editButton(shown));
  }
  function onsubmit(event) {
    event.preventDefault();
    if (!refused()) close(edit(conversation, model, message, editor.draft));
  }
  function onkeydown(event) {
    if (event.key !== "Escape" || event.isComposing) return;
    event.stopPropagation(); // or it would also stop a reply
    close(message);
  }
  return h("form", { class: "composer editing", onsubmit, onkeydown, ...(isQuestion && editor.dropZone()) },
    editor.attachments(model),
    editor.field({ "aria-label": "Edited text" }),
    h("footer", {},
      isQuestion && editor.attachButton(),
      h("button", { type: "button", class: "small", onclick: () => close(message) }, "Cancel"),
      h("button", { class: "small primary", "aria-disabled": refused() }, isQuestion && model ? "Save and send" : "Save")));
}
