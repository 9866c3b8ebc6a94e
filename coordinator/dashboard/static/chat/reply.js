import { cluster } from "../cluster/state.js";
import { h } from "../lib/dom.js";
import { count, duration, loadProgress, number, rate } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { sum } from "../lib/math.js";
import { problem } from "../lib/widgets.js";
import { answerOf, hasOutput } from "./conversation.js";
import { prose } from "./prose.js";
import { sourceList } from "./sources.js";
import { callStep, reasoningStep } from "./steps.js";

const ENDINGS = {
  stopped: "Stopped.",
  edited: "Edited.",
  running: "Unfinished: its page was closed, or it is running in another tab.",
  length: "Cut off: the reply reached the model’s context or token limit.",
  repetition: "Cut off: the model was repeating itself.",
};
const CACHE_SOURCES = { device: "on the device", ram: "from RAM", disk: "from disk", peer: "from another node" };
const TOO_LONG = /^prompt is too long/;

export function replyView(reply, { running, visits, buttons, retryError }) {
  const last = reply.rounds.at(-1);
  const betweenRounds = last?.calls.length > 0 && last.finish && last.calls.every((call) => call.result);
  const silent = betweenRounds || !last || !hasOutput(last);
  return h("article", { class: "reply", "aria-label": `Reply by ${reply.model}`, "aria-busy": running },
    h("div", {}, reply.rounds.map((round) => roundView(round, running && round === last, visits))),
    running && silent && h("p", { class: "waiting" }, h("span", { class: "spinner" }), waitingFor(reply)),
    !running && h("div", { class: "notes" },
      notesOf(reply).map((note) => h("p", { class: "ending" }, note)),
      reply.error && problem(withCure(reply.error)),
      retryError && problem(`The retry failed, so this reply stays. ${withCure(retryError)}`)),
    !running && sourceList(reply),
    h("footer", {}, h("div", { class: "buttons" }, buttons), last?.node && stats(reply)));
}

const withCure = (error) =>
  TOO_LONG.test(error) ? `${error.replace(/\.$/, "")}. Edit or delete a message, or start a new chat.` : error;

function roundView(round, live, visits) {
  const growing = live && !round.finish;
  const thinking = growing && !round.content && !round.calls.length;
  return h("div", { class: "round" },
    round.reasoning && reasoningStep(round, thinking, visits),
    round.content && h("div", { class: "answer" }, prose(round, "content", growing, visits)),
    round.calls.map((call) => callStep(call, live)));
}

function waitingFor({ model, rounds }) {
  if (rounds.length) return "Reading the prompt";
  if (cluster.models.find(({ id }) => id === model)?.loaded) return "Waiting for a node";
  const offer = cluster.now?.nodes.flatMap((node) => node.offers).find((o) => o.model === model && o.load_stage);
  return offer ? `Loading ${model}: ${loadProgress(offer)}` : `Loading ${model}`;
}

/** How it ended, unless that was well, and what of the request was not used. */
export const notesOf = (reply) => [endingOf(reply), ...(reply.warnings ?? [])].filter(Boolean);

function endingOf(reply) {
  const known = [reply.state, reply.rounds.at(-1)?.finish].find((key) => Object.hasOwn(ENDINGS, key));
  if (known) return ENDINGS[known];
  if (reply.state === "done" && !answerOf(reply)) return "The model gave no answer.";
  return reply.out_of_rounds && "Browsing reached its limit, so the model answered with what it had.";
}

/** Tokens are those of all rounds; the prompt and its wait are the last round's. */
function stats({ model, rounds }) {
  const visited = rounds.flatMap(({ moves, node }) => [...moves.map((move) => move.from), node]);
  const nodes = visited.filter((node, index) => node !== visited[index - 1]);
  const accounts = rounds.map((round) => round.account).filter(Boolean);
  const tokens = sum(accounts, (each) => each.completion_tokens);
  const speed = (tokens - accounts.length) / sum(accounts, (each) => each.decode_seconds);
  const last = rounds.at(-1).account;
  return h("ul", { class: "stats" },
    h("li", { title: `${model} on ${nodes.join(", then ")}` }, icon("cluster"), nodes.join(" → ")),
    last && [
      speed > 0 && speed < Infinity && h("li", {}, `${rate(speed)} tok/s`),
      h("li", {}, count(tokens, "token")),
      h("li", { title: "Prompt tokens that were found in a cache" }, cacheUse(last)),
      h("li", {}, `first token in ${duration(last.first_token_seconds)}`),
    ]);
}

function cacheUse({ cached_tokens: cached, prompt_tokens: prompt, cache_sources: sources }) {
  const used = Object.entries(CACHE_SOURCES).filter(([name]) => sources?.[name] > 0);
  const places = used.map(([name, words]) => (used.length > 1 ? `${number(sources[name])} ${words}` : words));
  return `${number(cached)} of ${number(prompt)} cached${places.length ? ` (${places.join(", ")})` : ""}`;
}
