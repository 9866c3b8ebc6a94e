// One reply: rounds of generation, with the model's browser calls run between them.

import { call, stream } from "../lib/api.js";
import { redraw } from "../lib/dom.js";
import { newRound, visitsOf } from "./conversation.js";
import { historyOf } from "./history.js";
import { change, save } from "./store.js";

const SAVE_MS = 2000;
const MAX_CALLS = 8;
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
  const saving = setInterval(() => change(conversation, {}), SAVE_MS);
  try {
    await runRounds({ conversation, reply, model, options, signal: stopper.signal });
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

async function runRounds(turn) {
  const { conversation, model, signal } = turn;
  const declared = conversation.browse ? model.capabilities.builtin_tools : [];
  const browser = declared.length ? await call("api/browser/tools", { signal }) : null;
  const tools = browser?.tools.filter((tool) => declared.includes(tool.function.name));
  // gpt-oss may call its browser unasked. It is then told once that it has none.
  for (let left = browser?.max_rounds ?? 1; left > 0; left--) {
    const { calls } = await generate(turn, { tools });
    if (!calls.length) return;
    for (const [index, made] of calls.entries()) {
      if (!browser || !conversation.browse) made.result = refusal("Tools are off. Answer without them.");
      else if (index >= MAX_CALLS) made.result = refusal(`Make at most ${MAX_CALLS} calls at once.`);
      else made.result = await browse(turn, made);
      redraw();
    }
  }
  turn.reply.out_of_rounds = Boolean(browser);
  await generate(turn, { tools, tool_choice: "none" });
}

const refusal = (error) =>
  ({ text: JSON.stringify({ error }), action: "", target: "", failed: true, sources: [] });

function browse({ conversation, signal }, { name, arguments: given }) {
  const body = { name, arguments: given, visits: visitsOf(conversation.messages) };
  return call("api/browser/call", { body, signal });
}

async function generate({ conversation, reply, model, options, signal }, tooling) {
  const messages = historyOf(conversation, model.capabilities.tools);
  const body = { model: model.id, messages, stream: true, ...options, ...tooling };
  const round = newRound();
  reply.rounds.push(round);
  redraw();
  let thinkingSince = null;
  for await (const { choices: [choice], tutti } of stream("v1/chat/completions", { body, signal })) {
    const { delta } = choice;
    // The operator chooses which of the two names reasoning has.
    const reasoning = delta.reasoning_content ?? delta.reasoning;
    if (reasoning) {
      round.reasoning += reasoning;
      thinkingSince ??= performance.now();
      round.reasoning_seconds = (performance.now() - thinkingSince) / 1000;
    }
    round.content += delta.content ?? "";
    for (const { index, id, function: { name, arguments: piece } } of delta.tool_calls ?? []) {
      (round.calls[index] ??= { id, name, arguments: "" }).arguments += piece;
    }
    if (tutti) note(round, tutti, choice.finish_reason);
    redraw();
  }
  return round;
}

function note(round, tutti, finish) {
  if (tutti.moved_to) {
    const field = round.content ? "content" : "reasoning";
    round.moves.push({ from: round.node, to: tutti.moved_to, field, at: round[field].length });
  }
  round.node = tutti.moved_to ?? tutti.node;
  if (finish) Object.assign(round, { finish: tutti.stop_reason ?? finish, account: tutti });
}
