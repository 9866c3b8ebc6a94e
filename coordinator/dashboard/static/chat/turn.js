// One reply. The coordinator runs the model's browser calls, so it may come in several rounds.

import { stream } from "../lib/api.js";
import { redraw } from "../lib/dom.js";
import { answerOf, visitsOf } from "./conversation.js";
import { change, save } from "./store.js";

const SAVE_MS = 2000;
const running = new Map();

export const isRunning = (id) => running.has(id);
export const stop = (id) => running.get(id)?.abort();

addEventListener("beforeunload", (event) => running.size && event.preventDefault());

/** `options` are fields of the request. The reply goes on while other views are shown. */
export async function answer(conversation, model, options) {
  const reply = { role: "assistant", model: model.id, state: "running", rounds: [] };
  const stopper = new AbortController();
  conversation.messages.push(reply);
  Object.assign(conversation, { model: model.id, updated: Date.now() });
  running.set(conversation.id, stopper);
  save(conversation);
  redraw();
  const saving = setInterval(() => change(conversation, {}), SAVE_MS);
  try {
    await read({ conversation, reply, model, options, signal: stopper.signal });
    reply.state = "done";
  } catch (error) {
    if (stopper.signal.aborted) reply.state = "stopped";
    else Object.assign(reply, { state: "failed", error: error.message });
  }
  clearInterval(saving);
  running.delete(conversation.id);
  change(conversation, { updated: Date.now() });
  redraw();
}

async function read({ conversation, reply, model, options, signal }) {
  const messages = historyOf(conversation, model.capabilities.tools);
  const visits = visitsOf(conversation.messages);
  const body = { model: model.id, messages, browse: Boolean(conversation.browse), visits, ...options };
  let round, thinkingSince;
  for await (const chunk of stream("api/dashboard/chat", { body, signal })) {
    const { node, moved_to: to, reasoning, content, calls, finish, account, results } = chunk;
    if (node) {
      reply.rounds.push((round = { reasoning: "", content: "", calls: [], moves: [], node }));
      reply.out_of_rounds = chunk.out_of_rounds;
      thinkingSince = null;
    } else if (to) {
      const field = round.content ? "content" : "reasoning";
      round.moves.push({ from: round.node, to, field, at: round[field].length });
      round.node = to;
    } else if (calls) {
      round.reasoning += reasoning;
      round.content += content;
      round.calls.push(...calls);
      if (reasoning) {
        thinkingSince ??= performance.now();
        round.reasoning_seconds = (performance.now() - thinkingSince) / 1000;
      }
    } else if (finish) Object.assign(round, { finish, account });
    else if (results) for (const call of round.calls) call.result ??= results[call.id];
    redraw();
  }
}

/** Chat Completions messages. */
function historyOf({ instructions, messages }, takesTools) {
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
