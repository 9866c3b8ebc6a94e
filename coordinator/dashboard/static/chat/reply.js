import { cluster } from "../cluster/state.js";
import { h } from "../lib/dom.js";
import { count, duration, loadProgress, number, rate } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { copyButton, iconButton, problem } from "../lib/widgets.js";
import { answerOf } from "./conversation.js";
import { prose } from "./prose.js";
import { portableAnswer, sourceList } from "./sources.js";
import { callStep, reasoningStep } from "./steps.js";

const ENDINGS = {
  stopped: "Stopped.",
  running: "Unfinished: its page was closed, or it is running in another tab.",
  length: "Cut off: the reply reached the model’s context or token limit.",
  repetition: "Cut off: the model was repeating itself.",
};

/** `retry` is given only for a reply that can be replaced. */
export function replyView(reply, { running, retry, visits }) {
  const last = reply.rounds.at(-1);
  const betweenRounds = last?.calls.length > 0 && last.finish && last.calls.every((call) => call.result);
  const silent = betweenRounds || !(last?.reasoning || last?.content || last?.calls.length);
  const ending = !running && endingOf(reply);
  return h("article", { class: "reply", "aria-label": `Reply by ${reply.model}`, "aria-busy": running },
    h("div", {}, reply.rounds.map((round) => roundView(round, running && round === last, visits))),
    running && silent && h("p", { class: "waiting" }, h("span", { class: "spinner" }), waitingFor(reply)),
    ending && h("p", { class: "ending" }, ending),
    reply.error && problem(reply.error),
    !running && sourceList(reply),
    h("footer", {},
      !running && answerOf(reply) && copyButton("Copy reply", () => portableAnswer(reply, visits())),
      !running && retry && iconButton("retry", "Retry", retry),
      last?.node && stats(reply)));
}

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
  const sum = (value) => accounts.reduce((total, each) => total + value(each), 0);
  const tokens = sum((each) => each.completion_tokens);
  const speed = (tokens - accounts.length) / sum((each) => each.decode_seconds);
  const last = rounds.at(-1).account;
  return h("ul", { class: "stats" },
    h("li", { title: `${model} on ${nodes.join(", then ")}` }, icon("cluster"), nodes.join(" → ")),
    last && [
      speed > 0 && speed < Infinity && h("li", {}, `${rate(speed)} tok/s`),
      h("li", {}, count(tokens, "token")),
      h("li", { title: "Prompt tokens that were found in the node’s cache" },
        `${number(last.cached_tokens)} of ${number(last.prompt_tokens)} cached`),
      h("li", {}, `first token in ${duration(last.first_token_seconds)}`),
    ]);
}
