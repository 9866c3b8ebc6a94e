// Conversations in IndexedDB, a record each, so that two tabs never overwrite each other's.

import { redraw } from "../lib/dom.js";
import { toast } from "../lib/toasts.js";
import { isConversation } from "./conversation.js";

const TABLE = "conversations";
const otherTabs = new BroadcastChannel("tutti.conversations");
let database = null;

export const conversations = new Map();

export async function loadConversations() {
  try {
    const opening = indexedDB.open("tutti");
    opening.onupgradeneeded = () => opening.result.createObjectStore(TABLE, { keyPath: "id" });
    database = await outcome(opening);
    const records = await outcome(database.transaction(TABLE).objectStore(TABLE).getAll());
    for (const record of records.filter(isConversation)) conversations.set(record.id, record);
    if (conversations.size < records.length) {
      toast("Some conversations are in a format that this Tutti cannot read. They are kept as they are.");
    }
  } catch {
    toast("This browser blocks storage, so conversations end with the page. Export any to keep.");
  }
}

export function save(conversation) {
  conversations.set(conversation.id, conversation);
  return write(conversation.id, (table) => table.put(conversation), conversation);
}

/** Saves it too, unless it has not begun or has been deleted. */
export function change(conversation, fields) {
  Object.assign(conversation, fields);
  if (conversations.has(conversation.id)) save(conversation);
}

export function forget(id) {
  conversations.delete(id);
  return write(id, (table) => table.delete(id));
}

async function write(id, change, conversation) {
  otherTabs.postMessage({ id, conversation });
  if (!database) return;
  try {
    const transaction = database.transaction(TABLE, "readwrite");
    change(transaction.objectStore(TABLE));
    transaction.commit();
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    toast(`The conversation was not saved (${error?.name}). Export it, and delete some old ones.`);
  }
}

const outcome = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

otherTabs.onmessage = ({ data: { id, conversation } }) => {
  if (isConversation(conversation)) conversations.set(id, conversation);
  else conversations.delete(id);
  redraw();
};
