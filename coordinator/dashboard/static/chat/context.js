// How full the model's context is: the last reply's count, and an estimate of what has changed since.

import { h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { sum } from "../lib/math.js";
import { isImage, sizeOf } from "./attachments.js";

const CHARACTERS_PER_TOKEN = 4;
const NEARLY_FULL = 0.8;

/** The size of an image or a PDF says little about its tokens, so only text files count. */
export function charactersOf({ instructions }, messages) {
  const isText = (file) => !isImage(file) && file.data.type !== "application/pdf";
  const ofCall = (call) => call.arguments.length + (call.result?.text.length ?? 0);
  const ofRound = ({ reasoning, content, calls }) => reasoning.length + content.length + sum(calls, ofCall);
  return instructions.length + sum(messages, ({ rounds, content, attachments }) =>
    rounds ? sum(rounds, ofRound) : content.length + sizeOf(attachments?.filter(isText) ?? []));
}

function tokensUsed(conversation, messages) {
  const now = charactersOf(conversation, messages);
  const index = messages.findLastIndex(({ rounds }) => rounds?.at(-1)?.account);
  if (index < 0) return { tokens: now / CHARACTERS_PER_TOKEN, exact: !now };
  const { prompt_tokens: prompt, completion_tokens: completion } = messages[index].rounds.at(-1).account;
  const counted = prompt + completion;
  const then = messages[index].characters ?? charactersOf(conversation, messages.slice(0, index + 1));
  const tokens = now < then ? (counted * now) / then : counted + (now - then) / CHARACTERS_PER_TOKEN;
  return { tokens, exact: now === then };
}

export function contextMeter(conversation, branch, draft, { context_length: size }) {
  const { tokens, exact } = tokensUsed(conversation, [...branch, draft]);
  const words = `${exact ? "" : "about "}${number(tokens)} of ${number(size)} tokens`;
  const tone = tokens >= size ? "bad" : tokens >= NEARLY_FULL * size ? "warn" : "";
  return size > 0 && h("div", {
    class: `context ${tone}`, role: "meter", title: `Context: ${words}`, "aria-label": "Context",
    "aria-valuenow": Math.min(Math.round(tokens), size), "aria-valuemax": size, "aria-valuetext": words,
  },
  h("svg", { class: "icon", viewBox: "0 0 20 20", "aria-hidden": true },
    h("circle", { cx: 10, cy: 10, r: 7 }),
    h("circle", { cx: 10, cy: 10, r: 7, pathLength: 100, "stroke-dasharray": `${Math.ceil((100 * tokens) / size)} 100` })),
  `${exact ? "" : "~"}${number(tokens)} / ${number(size)}`);
}
