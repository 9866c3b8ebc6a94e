// Conversations in IndexedDB, a record each. A tab stores and announces only what it has changed,
// so that two tabs in one conversation never overwrite each other's messages.

import { Table } from "../lib/database.js";
import { redraw } from "../lib/dom.js";
import { prefer, preference } from "../lib/preferences.js";
import { toast } from "../lib/toasts.js";
import { newConversation, newId, readConversation } from "./conversation.js";

const table = new Table("tutti", "conversations");
const otherTabs = new BroadcastChannel("tutti.conversations.v2");
const unsaved = new Set(); // ids whose last write failed
const revisions = new WeakMap();

export const conversations = new Map();

/** The ids of records that this Tutti cannot read, and so must not replace. */
export const unreadable = new Set();

/** The new chat. It is stored with its first message, and until then its settings last with the tab. */
export let blank = { ...newConversation(), ...JSON.parse(preference("blank") ?? "{}"), id: newId() };

/** Grows with each change. */
export const revisionOf = (conversation) => revisions.get(conversation) ?? 0;

export async function loadConversations() {
  try {
    for (const record of await table.open()) {
      const conversation = readConversation(record);
      if (conversation) conversations.set(conversation.id, conversation);
      else unreadable.add(record.id);
    }
    if (unreadable.size) {
      toast("Some conversations are in a format that this Tutti cannot read. They are kept as they are.");
    }
  } catch {
    toast("This browser blocks storage, so conversations end with the page. Export any to keep.");
  }
}

/** For one that is not stored yet. */
export function save(conversation) {
  const { id } = conversation;
  if (conversation === blank) {
    blank = newConversation();
    prefer("blank", undefined);
  }
  conversations.set(id, conversation);
  otherTabs.postMessage({ id, conversation });
  return reported(id, table.put(conversation));
}

/**
 * A patch may have `fields` of the conversation, and messages to `add`, to `update` (an id and some
 * fields each) and to `remove` (ids). What follows a removed message takes its place.
 */
export async function amend(conversation, patch) {
  const { id } = conversation;
  const snapshot = structuredClone(patch);
  apply(conversation, patch);
  if (conversation === blank) prefer("blank", JSON.stringify(blank), false);
  if (!conversations.has(id)) return;
  otherTabs.postMessage({ id, patch: snapshot });
  if (unsaved.delete(id)) return reported(id, table.put(conversation));
  await reported(id, table.update(id, (record) => {
    const stored = readConversation(record);
    return stored && apply(stored, snapshot);
  }));
}

export const change = (conversation, fields) => amend(conversation, { fields });

export async function forget(id) {
  conversations.delete(id);
  unsaved.delete(id);
  otherTabs.postMessage({ id });
  await reported(id, table.delete(id));
  // That may have made room for those that did not fit.
  for (const waiting of [...unsaved].filter((each) => conversations.has(each))) amend(conversations.get(waiting), {});
}

/** Resolves, once the writes so far have ended, to whether the conversation is stored whole. */
export const isStored = (id) => table.flush().then(() => !unsaved.has(id), () => false);

export const forgetConversations = () => table.clear();

export const flushConversations = () => table.flush();

function apply(conversation, { fields, add = [], update = [], remove = [] }) {
  const { messages } = conversation;
  const find = (id) => messages.find((message) => message.id === id);
  for (const message of add.filter(({ id }) => !find(id))) {
    if (!find(message.parent)) message.parent = null; // another tab may have just removed it
    messages.push(message);
  }
  for (const { rounds, ...changed } of update.filter(({ id }) => find(id))) {
    const message = Object.assign(find(changed.id), changed);
    // The rounds stay the same objects, by which the views remember them.
    rounds?.forEach((round, index) => Object.assign((message.rounds[index] ??= {}), round));
  }
  for (const removed of remove.map(find).filter(Boolean)) {
    messages.splice(messages.indexOf(removed), 1);
    for (const message of messages) if (message.parent === removed.id) message.parent = removed.parent;
  }
  revisions.set(conversation, revisionOf(conversation) + 1);
  return Object.assign(conversation, fields);
}

const reported = (id, writing) =>
  writing.catch((error) => {
    unsaved.add(id);
    toast(`The conversation was not saved (${error?.name}). Export it, and delete some old ones.`);
  });

addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());

otherTabs.onmessage = ({ data: { id, conversation, patch } }) => {
  if (conversation) conversations.set(id, conversation);
  else if (!patch) conversations.delete(id);
  else if (conversations.has(id)) apply(conversations.get(id), patch);
  redraw();
};
