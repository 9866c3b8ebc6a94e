// A branch as Chat Completions messages.

import { toDataUrl } from "../lib/files.js";
import { isImage, MAX_BYTES } from "./attachments.js";
import { answerOf, attachmentsOf } from "./conversation.js";

const PART = /messages\[(\d+)\]\.content\[(\d+)\]/g;
const NO_ROOM = "the conversation’s files are too large to send together";

/**
 * Returns the `messages`, `warnings` about what they lack, and `withNames`, which puts the files'
 * names in place of their paths in a message from the coordinator.
 */
export async function historyOf({ instructions }, branch, takesTools) {
  const leftOut = oldestOverLimit(branch);
  const names = new Map();
  async function partOf(file) {
    if (leftOut.includes(file)) return { type: "text", text: `[${file.name} was left out: ${NO_ROOM}.]` };
    const url = await toDataUrl(file.data);
    const part = isImage(file)
      ? { type: "image_url", image_url: { url } }
      : { type: "file", file: { filename: file.name, file_data: url } };
    names.set(part, file.name);
    return part;
  }
  async function messagesOf(message) {
    const { role, content, attachments } = message;
    if (role === "assistant") return replyMessages(message, takesTools);
    if (!attachments?.length) return { role, content };
    const parts = await Promise.all(attachments.map(partOf));
    return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
  }
  const system = instructions.trim() ? [{ role: "system", content: instructions }] : [];
  const messages = system.concat(...(await Promise.all(branch.map(messagesOf))));
  return {
    messages,
    warnings: leftOut.map(({ name }) => `${name} was left out: ${NO_ROOM}.`),
    withNames: (text) => text.replace(PART, (path, at, part) => names.get(messages[at]?.content[part]) ?? path),
  };
}

function oldestOverLimit(branch) {
  let total = 0;
  return attachmentsOf(branch).reverse().filter(({ data }) => (total += data.size) > MAX_BYTES);
}

function replyMessages(reply, takesTools) {
  if (takesTools) return reply.rounds.flatMap(roundMessages);
  return answerOf(reply) ? { role: "assistant", content: answerOf(reply) } : [];
}

/** Reasoning goes back too: a model needs it in a tool loop, and the server drops the rest. */
function roundMessages({ reasoning, content, calls }) {
  const answered = calls.filter((call) => call.result);
  if (!content && !answered.length) return [];
  const tool_calls = answered.map(({ id, name, arguments: given }) =>
    ({ id, type: "function", function: { name, arguments: given } }));
  return [
    { role: "assistant", content, reasoning_content: reasoning, tool_calls },
    ...answered.map(({ id, result }) => ({ role: "tool", tool_call_id: id, content: result.text })),
  ];
}
