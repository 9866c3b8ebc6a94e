// Messages that are being written or edited. They outlast the page, in IndexedDB. Each tab also
// keeps its own text, since two may be writing in one conversation.
// A draft's id is "new", its conversation's, or for an edit CONVERSATION.MESSAGE.

import { Table } from "../lib/database.js";
import { prefer, preference } from "../lib/preferences.js";
import { toast } from "../lib/toasts.js";

// A table for each field, so that a keystroke does not write the files again.
const tables = {
  content: new Table("tutti.v1.draft-texts", "drafts"),
  attachments: new Table("tutti.v1.draft-files", "drafts"),
};
const drafts = new Map();

function remember(id, fields) {
  drafts.set(id, { ...drafts.get(id), ...fields });
}

export async function loadDrafts() {
  const records = await Promise.all(Object.values(tables).map((table) => table.open().catch(() => [])));
  for (const { id, ...fields } of records.flat()) remember(id, fields);
}

export const hasDrafts = () => [...drafts.values()].some((draft) => draft.content || draft.attachments?.length);

/** Its `content` and `attachments`, or undefined. */
export function draftOf(id) {
  const content = preference(`draft.${id}`) ?? drafts.get(id)?.content ?? (drafts.has(id) ? "" : undefined);
  return content === undefined ? undefined : { content, attachments: drafts.get(id)?.attachments ?? [] };
}

export function keepDraft(id, fields) {
  remember(id, fields);
  if ("content" in fields) prefer(`draft.${id}`, fields.content, false);
  for (const [name, value] of Object.entries(fields)) {
    tables[name].put({ id, [name]: value })
      .catch((error) => toast(`The draft was not saved (${error?.name}). Delete some old conversations.`));
  }
}

/** The stored copy stays until `sent` has ended. A part that this tab never had is another tab's. */
export async function dropDraft(id, sent) {
  const had = Object.keys(drafts.get(id) ?? {});
  drafts.delete(id);
  prefer(`draft.${id}`, undefined);
  if (sent && !(await sent)) return;
  for (const name of had.filter((each) => drafts.get(id)?.[each] === undefined)) tables[name].delete(id);
}

/** Drops those in a conversation, and returns a function that brings them back. */
export function dropDrafts(conversationId) {
  const dropped = [...drafts].filter(([id]) => id.split(".")[0] === conversationId);
  for (const [id] of dropped) dropDraft(id);
  return () => dropped.forEach(([id, draft]) => keepDraft(id, draft));
}

export const forgetDrafts = () => Promise.all(Object.values(tables).map((table) => table.clear()));
