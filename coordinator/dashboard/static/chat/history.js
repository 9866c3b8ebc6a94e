// A conversation as Chat Completions messages.

import { answerOf } from "./conversation.js";

export function historyOf({ instructions, messages }, takesTools) {
  const system = instructions.trim() ? [{ role: "system", content: instructions }] : [];
  return system.concat(messages.flatMap((message) => {
    if (message.role === "user") return { role: "user", content: message.content };
    if (takesTools) return message.rounds.flatMap(roundMessages);
    return answerOf(message) ? { role: "assistant", content: answerOf(message) } : [];
  }));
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
