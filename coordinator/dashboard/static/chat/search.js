import { attachmentsOf } from "./conversation.js";
import { revisionOf } from "./store.js";

const known = new WeakMap();

/** Case, accents and the kind of space make no difference. */
export const folded = (text) =>
  text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase().replace(/\s+/g, " ").trim();

/** Whether its title, its instructions or a message of any branch holds the folded `query`. */
export function matches(conversation, query) {
  const revision = revisionOf(conversation);
  if (known.get(conversation)?.revision !== revision) known.set(conversation, { revision, text: textOf(conversation) });
  const entry = known.get(conversation);
  if (entry.query !== query) Object.assign(entry, { query, found: entry.text.includes(query) });
  return entry.found;
}

function textOf({ title, instructions, messages }) {
  const contents = messages.flatMap((message) => message.rounds ?? message).map(({ content }) => content);
  const names = attachmentsOf(messages).map(({ name }) => name);
  return [title, instructions, ...contents, ...names].map(folded).join("\n");
}
