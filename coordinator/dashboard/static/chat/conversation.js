// The stored and exported form of a conversation. docs/dashboard.md describes it.

import { isTree } from "./branches.js";

export const VERSION = 2;
const TITLE_LENGTH = 60;

export function newId() {
  // Not randomUUID, which a page on a plain-HTTP LAN address lacks.
  return [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("");
}

export const newConversation = () => ({
  version: VERSION, id: newId(), title: "", updated: Date.now(),
  model: "", instructions: "", browse: false, current: null, messages: [],
});

export const newMessage = (parent, fields) => ({ id: newId(), parent, created: Date.now(), ...fields });

export const newRound = (fields) => ({ reasoning: "", content: "", calls: [], moves: [], ...fields });

export function titleFor(text) {
  const letters = [...text.slice(0, 4 * TITLE_LENGTH).replace(/\s+/g, " ").trim()];
  return letters.slice(0, TITLE_LENGTH).join("") + (letters.length > TITLE_LENGTH ? "…" : "");
}

export const attachmentsOf = (messages) => messages.flatMap((message) => message.attachments ?? []);

export const resultsOf = (messages) =>
  messages.flatMap((message) => message.rounds ?? [])
    .flatMap((round) => round.calls).map((call) => call.result).filter(Boolean);

/** What each of gpt-oss's cursors stands for, in order. */
export const visitsOf = (messages) => resultsOf(messages).map((r) => r.visit).filter(Boolean);

export const answerOf = (reply) => reply.rounds.map((r) => r.content).filter(Boolean).join("\n\n");

export const contentOf = (message) => (message.rounds ? answerOf(message) : message.content);

export const hasOutput = (round) => Boolean(round.reasoning || round.content || round.calls.length);

export const isEmptyReply = (message) => message.role === "assistant" && !message.rounds.some(hasOutput);

const text = (value) => typeof value === "string";
const number = Number.isFinite;
const id = (value) => text(value) && /^\w+$/.test(value);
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
const place = { id, parent: (parent) => parent === null || id(parent), created: optional(number) };
const question = shape({
  ...place, role: (role) => role === "user", content: text,
  attachments: optional(listOf(shape({ name: text, data: (data) => data instanceof Blob }))),
});
const reply = shape({
  ...place, role: (role) => role === "assistant", model: text, state: text, error: optional(text),
  warnings: optional(listOf(text)), characters: optional(number), rounds: listOf(round),
});
const message = (value) => (value?.rounds === undefined ? question : reply)(value);
const isConversation = shape({
  version: (version) => (text(version) || number(version)) && Number(version) === VERSION,
  id, title: text, updated: number, model: text, instructions: text,
  temperature: optional(number), max_tokens: optional(number), current: optional(id),
  messages: (messages) => listOf(message)(messages) && isTree(messages),
});

/** A record of any version so far, in the present one. Null if it is damaged or newer. */
export function readConversation(record) {
  const upgraded = [1, "1"].includes(record?.version) ? fromVersion1(record) : record;
  return isConversation(upgraded) ? upgraded : null;
}

/** Its list becomes one branch. The ids follow from the places, so that every tab finds the same. */
function fromVersion1(record) {
  const linked = (each, index) => ({ id: `m${index}`, parent: index ? `m${index - 1}` : null, ...each });
  const messages = Array.isArray(record.messages) && record.messages.map(linked);
  return { ...record, version: VERSION, current: null, messages };
}
