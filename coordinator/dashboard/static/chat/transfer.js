// Export and import of all conversations. In the file, an attachment's Blob is a data URL.

import { download, fromDataUrl, readText, toDataUrl } from "../lib/files.js";
import { count } from "../lib/format.js";
import { toast } from "../lib/toasts.js";
import { attachmentsOf, readConversation, VERSION } from "./conversation.js";
import { conversations, save, unreadable } from "./store.js";

const FORMAT = "tutti-conversations";

export async function exportAll() {
  const all = [...conversations.values()];
  try {
    const urls = new Map();
    for (const { data } of all.flatMap(({ messages }) => attachmentsOf(messages))) urls.set(data, await toDataUrl(data));
    const file = { format: FORMAT, version: VERSION, conversations: all };
    download(`${FORMAT}.json`, JSON.stringify(file, (_, value) => urls.get(value) ?? value, 2));
  } catch (error) {
    toast(`The export failed (${error.name}). If there are many large attachments, delete some.`);
  }
}

export async function importFile(file) {
  const data = await readText(file).then(JSON.parse).catch(() => null);
  if (data?.format === FORMAT && data.version > VERSION) {
    return toast(`${file.name} is from a newer Tutti. Upgrade Tutti to import it.`);
  }
  if (data?.format !== FORMAT || !Array.isArray(data.conversations)) {
    return toast(`${file.name} is not an export of Tutti’s conversations.`);
  }
  const sound = data.conversations.map(decoded).filter(Boolean);
  const saving = sound.flatMap((each) => {
    const id = freeId(each);
    return id ? save({ ...each, id }) : [];
  });
  await Promise.all(saving);
  const damaged = data.conversations.length - sound.length;
  const skipped = damaged ? ` Skipped ${damaged} that could not be read.` : "";
  toast(`Imported ${count(saving.length, "new conversation")}.${skipped}`);
}

function decoded(record) {
  try {
    for (const attachment of attachmentsOf(record.messages)) attachment.data = fromDataUrl(attachment.data);
    return readConversation(record);
  } catch {
    return null;
  }
}

/**
 * Nothing is overwritten: a conversation that differs from ours of the same id becomes a copy.
 * The copy's id follows from its content, so it is made once. Null if it is here already.
 */
function freeId(conversation) {
  const ours = conversations.get(conversation.id);
  if (!ours && !unreadable.has(conversation.id)) return conversation.id;
  const hash = hashOf(conversation);
  const copy = `${conversation.id}_${hash}`;
  return (ours && hash === hashOf(ours)) || conversations.has(copy) ? null : copy;
}

/** FNV-1a, since a page on a plain-HTTP LAN address has no `crypto.subtle`. */
function hashOf({ title, instructions, messages }) {
  let hash = 0x811c9dc5;
  for (const letter of JSON.stringify([title, instructions, messages])) {
    hash = Math.imul(hash ^ letter.codePointAt(0), 0x01000193);
  }
  return (hash >>> 0).toString(36);
}
