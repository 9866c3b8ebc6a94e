// What comes before an answer, each a line that unfolds: reasoning, and calls.

import { h } from "../lib/dom.js";
import { count, duration, hostOf } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { externalLink } from "../lib/widgets.js";
import { follow } from "./follow.js";
import { moveMark, prose } from "./prose.js";

const ACTIONS = {
  search: ["search", "Searched", "Could not search"],
  open: ["globe", "Opened", "Could not open"],
  read: ["page", "Read", "Could not read"],
  find: ["search", "Looked for", "Could not look for"],
};
const unfolded = new WeakMap();

function step(subject, { openAtFirst = false, state = "", summary, body }) {
  const open = unfolded.get(subject) ?? openAtFirst;
  return h("div", { class: `step ${state}` },
    h("button", { "aria-expanded": open, onclick: () => unfolded.set(subject, !open) },
      summary(open), icon("chevron")),
    open && body());
}

export function reasoningStep(round, thinking, visits) {
  const moves = round.moves.filter((move) => move.field === "reasoning");
  const seconds = round.reasoning_seconds ?? 0;
  const past = seconds < 1 ? "Thought for a moment" : `Thought for ${duration(seconds)}`;
  const scrolling = thinking ? { key: "live", created: follow } : {};
  return step(round, {
    openAtFirst: thinking,
    state: thinking ? "reasoning live" : "reasoning",
    summary: (open) =>
      [icon("thought"), h("b", {}, thinking ? "Thinking" : past), ...(open ? [] : moves.map(moveMark))],
    body: () => h("div", { class: "detail", ...scrolling }, prose(round, "reasoning", thinking, visits)),
  });
}

const wordsFor = ({ name, result }) =>
  Object.hasOwn(ACTIONS, result?.action) ? ACTIONS[result.action] : ["globe", "", `Did not run ${name}`];

/** Such as "Searched" or "Could not open". */
export function outcomeOf(call) {
  const [, done, failed] = wordsFor(call);
  return call.result && !call.result.failed ? done : failed;
}

export function callStep(call, running) {
  const { result } = call;
  const [symbol] = wordsFor(call);
  const target = result ? result.target.replace(/^https?:\/\/(www\.)?/, "") : "";
  const hits = result?.action === "search" && !result.failed;
  return step(call, {
    state: result?.failed ? "call failed" : !result && running ? "call live" : "call",
    summary: () => [
      icon(result?.failed ? "alert" : symbol),
      h("b", {}, running && !result ? `Running ${call.name}` : outcomeOf(call)),
      h("span", { class: "clipped", dir: "auto" }, target),
      hits && h("small", {}, count(result.sources.length, "result")),
      call.cut && h("small", {}, "cut to fit"),
    ],
    body: () => h("div", { class: "detail" },
      h("ul", { class: "hits" }, result?.sources.map(hit)),
      h("pre", { class: "exchange", tabindex: 0 },
        h("b", {}, `${call.name} ${call.arguments}\n`), result?.text)),
  });
}

const hit = ({ url, title }) =>
  h("li", {}, externalLink(url, { class: "clipped", dir: "auto" }, title || url), h("small", {}, hostOf(url)));
