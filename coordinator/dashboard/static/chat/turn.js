// One reply. The coordinator runs the model's browser calls, so it may come in several rounds.

import { stream } from "../lib/api.js";
import { redraw } from "../lib/dom.js";
import { sizeOf } from "./attachments.js";
import { pathTo } from "./branches.js";
import { charactersOf } from "./context.js";
import { attachmentsOf, newMessage, newRound, visitsOf } from "./conversation.js";
import { historyOf } from "./history.js";
import { amend, conversations } from "./store.js";

const SAVE_MS = 2000;
// Each save writes the attachments again, so large ones make it more seldom.
const SAVED_BYTES_PER_MS = 2000;
const running = new Map(); // by the conversation's id

export const isRunning = (id) => running.has(id);
export const runningReply = (id) => running.get(id)?.reply;

/** Resolves once the reply has ended. */
export function stop(id) {
  running.get(id)?.stopper.abort();
  return running.get(id)?.ended;
}

export const stopAll = () => Promise.all([...running.keys()].map(stop));

addEventListener("beforeunload", (event) => running.size && event.preventDefault());

/**
 * Adds a reply to `question`, and resolves to it when it has ended. `options` are fields of the
 * request. The reply goes on while other views are shown.
 */
export function answer(conversation, question, model, options) {
  const reply = newMessage(question.id, { role: "assistant", model: model.id, state: "running", rounds: [] });
  const branch = pathTo(conversation, question.id);
  amend(conversation, { add: [reply], fields: { model: model.id, current: reply.id, updated: Date.now() } });
  const turn = { conversation, branch, reply, model, options, stopper: new AbortController() };
  running.set(conversation.id, turn);
  redraw();
  return (turn.ended = run(turn));
}

async function run(turn) {
  const { conversation, branch, reply, stopper } = turn;
  function store(fields) {
    const { parent, ...written } = reply; // another tab may be changing its parent
    return amend(conversation, { update: [written], fields });
  }
  const deleted = () => conversations.get(conversation.id) !== conversation || !conversation.messages.includes(reply);
  const pause = SAVE_MS + sizeOf(attachmentsOf(conversation.messages)) / SAVED_BYTES_PER_MS;
  const saving = setInterval(() => (deleted() ? stopper.abort() : store()), pause);
  let history;
  try {
    history = await historyOf(conversation, branch, turn.model.capabilities.tools);
    await read(turn, history);
    reply.state = "done";
  } catch (error) {
    if (stopper.signal.aborted) reply.state = "stopped";
    else Object.assign(reply, { state: "failed", error: history?.withNames(error.message) ?? error.message });
  }
  clearInterval(saving);
  running.delete(conversation.id);
  reply.characters = charactersOf(conversation, [...branch, reply]);
  redraw();
  store({ updated: Date.now() });
  return reply;
}

async function read({ conversation, branch, reply, model, options, stopper }, { messages, warnings, withNames }) {
  const browse = Boolean(conversation.browse);
  const body = { model: model.id, messages, browse, visits: visitsOf(branch), ...options };
  let round, thinkingSince;
  for await (const chunk of stream("api/dashboard/chat", { body, signal: stopper.signal })) {
    const { node, moved_to: to, reasoning, content, calls, finish, account, results } = chunk;
    if (node) {
      reply.rounds.push((round = newRound({ node })));
      reply.out_of_rounds = chunk.out_of_rounds;
      if (reply.rounds.length === 1) reply.warnings = warnings; // it may never finish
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
    } else if (finish) {
      Object.assign(round, { finish, account });
      reply.warnings = [...warnings, ...account.warnings.map(withNames)];
    } else if (results) {
      for (const call of round.calls.filter(({ id }) => id in results)) {
        Object.assign(call, { result: results[call.id], cut: chunk.cut });
      }
    }
    redraw();
  }
}
