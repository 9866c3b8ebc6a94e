// What a user does with messages. Editing and retrying add a version, and replace nothing.

import { redraw } from "../lib/dom.js";
import { toast } from "../lib/toasts.js";
import { branchOf, childrenByParent } from "./branches.js";
import { requestOptions } from "./controls.js";
import { contentOf, isEmptyReply, newMessage, newRound, titleFor } from "./conversation.js";
import { toEnd } from "./follow.js";
import { amend, blank, change, save } from "./store.js";
import { answer, runningReply, stop } from "./turn.js";

/** Why a reply's last retry gave nothing. It is not stored. */
export const retryErrors = new WeakMap();

export function send(conversation, model, draft) {
  if (conversation === blank) save(conversation);
  if (!conversation.title) change(conversation, { title: titleFor(draft.content) || titleFor(draft.attachments[0].name) });
  location.hash = `#/chat/${conversation.id}`;
  addQuestion(conversation, model, branchOf(conversation).at(-1)?.id ?? null, draft);
}

function addQuestion(conversation, model, parent, { content, attachments }) {
  const question = newMessage(parent, { role: "user", content, attachments });
  amend(conversation, { add: [question], fields: { current: question.id, updated: Date.now() } });
  if (model) ask(conversation, model, question);
  return question;
}

export function ask(conversation, model, question) {
  toEnd(document.querySelector(".scroller"));
  return answer(conversation, question, model, requestOptions(conversation, model));
}

/** Returns the new version. That of a question is answered, if there is a model. */
export function edit(conversation, model, message, draft) {
  if (message.role === "user") return addQuestion(conversation, model, message.parent, draft);
  // Its browsing stays, for the citations in it and the cursors after it.
  const browsing = message.rounds.filter(({ calls }) => calls.length)
    .map(({ reasoning, calls }) => newRound({ reasoning, calls }));
  const rounds = [...browsing, newRound({ content: draft.content })];
  const reply = newMessage(message.parent, { role: "assistant", model: message.model, state: "edited", rounds });
  amend(conversation, { add: [reply], fields: { current: reply.id, updated: Date.now() } });
  return reply;
}

/** A version with nothing in it is not kept beside another. */
export async function retry(conversation, model, question, earlier) {
  const current = branchOf(conversation).at(-1).id;
  const isDispensable = (reply) =>
    isEmptyReply(reply) && !conversation.messages.some(({ parent }) => parent === reply.id);
  retryErrors.delete(earlier);
  if (isDispensable(earlier)) amend(conversation, { remove: [earlier.id] });
  const reply = await ask(conversation, model, question);
  if (!isDispensable(reply) || isEmptyReply(earlier) || !conversation.messages.includes(earlier)) return;
  amend(conversation, { remove: [reply.id], fields: { current } });
  if (reply.state !== "stopped") retryErrors.set(earlier, reply.error ?? "The model gave no answer.");
  redraw();
}

/** Deletes that message alone, but for replies to it that are only an error. */
export function remove(conversation, message) {
  const children = childrenByParent(conversation.messages);
  const childrenOf = ({ id }) => children.get(id) ?? [];
  const removed = [message, ...childrenOf(message).filter(isEmptyReply)];
  if (removed.includes(runningReply(conversation.id))) stop(conversation.id);
  const branch = branchOf(conversation);
  const undo = {
    add: removed,
    update: removed.flatMap(childrenOf).map(({ id, parent }) => ({ id, parent })),
    fields: { current: branch.at(-1).id },
  };
  const current = branch.findLast((each) => !removed.includes(each))?.id ?? null;
  amend(conversation, { remove: removed.map(({ id }) => id), fields: { current } });
  const opening = titleFor(contentOf(message));
  toast(opening ? `Deleted “${opening}”.` : "Deleted a message.", () => amend(conversation, undo), conversation);
}
