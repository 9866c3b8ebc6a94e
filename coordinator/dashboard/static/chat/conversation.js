// The stored and exported form of a conversation. docs/dashboard.md describes it.

export const VERSION = 1;
const TITLE_LENGTH = 60;

export function newId() {
  // Not randomUUID, which a page on a plain-HTTP LAN address lacks.
  return [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("");
}

export const newConversation = () => ({
  version: VERSION, id: newId(), title: "", updated: Date.now(),
  model: "", instructions: "", browse: false, messages: [],
});

export function titleFor(text) {
  const letters = [...text.slice(0, 4 * TITLE_LENGTH).replace(/\s+/g, " ").trim()];
  return letters.slice(0, TITLE_LENGTH).join("") + (letters.length > TITLE_LENGTH ? "…" : "");
}

export const resultsOf = (messages) =>
  messages.flatMap((message) => message.rounds ?? [])
    .flatMap((round) => round.calls).map((call) => call.result).filter(Boolean);

/** What each of gpt-oss's cursors stands for, in order. */
export const visitsOf = (messages) => resultsOf(messages).map((r) => r.visit).filter(Boolean);

export const answerOf = (reply) => reply.rounds.map((r) => r.content).filter(Boolean).join("\n\n");

const text = (value) => typeof value === "string";
const number = Number.isFinite;
const optional = (check) => (value) => value === undefined || value === null || check(value);
const listOf = (check) => (value) => Array.isArray(value) && value.every(check);
const shape = (fields) => (value) =>
  value instanceof Object && Object.entries(fields).every(([name, check]) => check(value[name]));

const result = shape({
  text, action: text, target: text, sources: listOf(shape({ url: text, title: text })),
});
const round = shape({
  reasoning: text,
  content: text,
  calls: listOf(shape({ id: text, name: text, arguments: text, result: optional(result) })),
  moves: listOf(shape({ from: text, to: text, field: text, at: number })),
  node: optional(text),
  finish: optional(text),
  reasoning_seconds: optional(number),
  account: optional(shape({ completion_tokens: number, tokens_per_second: optional(number) })),
});
const question = shape({ role: (role) => role === "user", content: text });
const reply = shape({
  role: (role) => role === "assistant", model: text, state: text, error: optional(text),
  rounds: listOf(round),
});

export const isConversation = shape({
  version: (version) => (text(version) || number(version)) && Number(version) === VERSION,
  id: (id) => text(id) && /^\w+$/.test(id),
  title: text, updated: number, model: text, instructions: text,
  messages: listOf((message) => (message?.rounds === undefined ? question : reply)(message)),
});
