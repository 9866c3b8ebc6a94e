// A round's reasoning or answer: Markdown, with citations, copy buttons and the marks of moves.

import { h } from "../lib/dom.js";
import { icon } from "../lib/icons.js";
import { copyButton, externalLink } from "../lib/widgets.js";
import { Markdown } from "./markdown.js";
import { CITATION, citedBy } from "./sources.js";

// A move passes through the formatter as one of these noncharacters.
const FIRST_MARK = 0xfdd0;
const MARKS = /[\ufdd0-\ufdef]/g;
const SPECIAL = new RegExp(`(${MARKS.source}|${CITATION.source})`);
const WORD_END = /\p{L}[.,;!?]?(?= )|\p{Script=Han}(?=\p{L})/gu;
const LOOK_BACK = 200;
const LEFT_TO_RIGHT = new Set(["figure", "code", "math"]);

const shown = new WeakMap();

/** `visits` is a function that gives the pages which the text may cite. */
export function prose(round, field, growing, visits) {
  const moves = round.moves.filter((move) => move.field === field);
  if (!shown.has(round)) shown.set(round, {});
  const state = (shown.get(round)[field] ??= { markdown: new Markdown(), places: [] });
  const text = round[field];
  for (const move of moves.slice(state.places.length)) {
    state.places.push(markPlace(text, move.at));
    state.markdown.restart();
  }
  const decorate = (block) => directed(decorated(block, { moves, visits }));
  const blocks = state.markdown.blocks(withMarks(text, state.places), growing, decorate);
  return h("div", { class: "markdown" },
    moves.filter((_, index) => state.places[index] === null).map(moveMark),
    h("div", { class: "blocks" }, blocks));
}

/** After a word, where a mark cannot change the Markdown. Null puts it before the text. */
function markPlace(text, at) {
  const start = Math.max(at - LOOK_BACK, 0);
  const last = [...text.slice(start, at + 1).matchAll(WORD_END)].at(-1);
  if (last) return start + last.index + last[0].length;
  return start ? at : null;
}

function withMarks(text, places) {
  return places.reduceRight((marked, at, index) =>
    at === null ? marked : marked.slice(0, at) + String.fromCharCode(FIRST_MARK + index) + marked.slice(at),
  text);
}

export const moveMark = ({ from, to }) =>
  h("span", { class: "moved", title: `${from} could not go on, so ${to} took over here.` },
    icon("moved"), `moved to ${to}`);

function decorated(node, context) {
  if (typeof node === "string") {
    return node.split(SPECIAL).map((part, index) => (index % 2 ? special(part, context) : part));
  }
  const children = node.children.flatMap((child) => decorated(child, context));
  if (node.tag === "figure") {
    const code = () => textOf(node.children[1]).replace(MARKS, "").replace(/\n$/, "");
    children[0].children.push(copyButton("Copy code", code));
  }
  // Code and formulas run left to right, and have no say in their paragraph's direction.
  return { ...node, attrs: LEFT_TO_RIGHT.has(node.tag) ? { ...node.attrs, dir: "ltr" } : node.attrs, children };
}

/** A block takes the direction of its first letter. Text that waits for its format is in the last block. */
const directed = (block) => (block.tag === "span" ? block : { ...block, attrs: { dir: "auto", ...block.attrs } });

const textOf = (node) => (typeof node === "string" ? node : node.children.map(textOf).join(""));

function special(text, { moves, visits }) {
  if (text.length === 1) {
    const move = moves[text.charCodeAt(0) - FIRST_MARK];
    return move ? moveMark(move) : text;
  }
  const page = citedBy(text, visits());
  if (!page) return text;
  const attrs = { class: "citation", title: page.title };
  return page.host ? externalLink(page.url, attrs, page.host) : h("span", attrs, "search");
}
