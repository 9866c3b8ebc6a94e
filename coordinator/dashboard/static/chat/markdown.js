// Shows a growing text as Markdown. The coordinator formats it, and is sent only the blocks at its
// end that may still change.

import { call } from "../lib/api.js";
import { h, redraw } from "../lib/dom.js";

const PAUSE_MS = 60;
// One long block is sent again and again, so it is sent more seldom, at this many characters a ms.
const CHARACTERS_PER_MS = 20;
const RETRY_MS = 5000;
// Text that has waited this long to be formatted is shown as it is.
const FORMAT_TIMEOUT_MS = 250;
const CONTAINERS = new Set([
  "p", "ul", "ol", "li", "blockquote", "figure", "pre", "code", "div", "table", "tbody", "tr", "td",
]);

export class Markdown {
  #decorate;
  #text = "";
  #growing = false;
  #settled = [];
  #settledLength = 0;
  #open = [];
  #formatted = 0; // how much of the text the blocks stand for
  #whole = true;
  #restarting = false;
  #busy = false;
  #late = false;

  /** `text` must begin with the last call's. `decorate` maps each block, once, to what is shown. */
  blocks(text, growing, decorate) {
    this.#decorate = decorate;
    this.#text = text;
    this.#growing = growing;
    if (!this.#busy && this.#stale) this.#catchUp();
    const blocks = [...this.#settled, ...this.#open];
    const waiting = this.#late ? text.slice(this.#formatted) : "";
    return waiting ? withEnding(blocks, decorate(h("span", { class: "unformatted" }, waiting))) : blocks;
  }

  /** The next text differs before its end. What is shown stays until that is formatted. */
  restart() {
    this.#restarting = true;
  }

  get #stale() {
    return this.#formatted < this.#text.length || !(this.#growing || this.#whole);
  }

  async #catchUp() {
    this.#busy = true;
    while (this.#stale) {
      const pause = await this.#format();
      redraw();
      if (pause === Infinity) return;
      if (pause > FORMAT_TIMEOUT_MS) this.#late = true;
      // A text that has ended need not wait its turn.
      const until = performance.now() + pause;
      while (performance.now() < until && (this.#growing || pause === RETRY_MS)) await sleep(PAUSE_MS);
    }
    this.#busy = false;
    redraw();
  }

  /** Returns how long to wait before the next time. */
  async #format() {
    // At the end the whole is formatted once, for links that are defined far from their use.
    const text = this.#text;
    const start = this.#growing && !this.#restarting ? this.#settledLength : 0;
    this.#restarting = false;
    const timer = setTimeout(() => [(this.#late = true), redraw()], FORMAT_TIMEOUT_MS);
    try {
      const found = await call("api/dashboard/markdown", { body: { text: text.slice(start) } });
      this.#settled = (start ? this.#settled : []).concat(found.settled.map(this.#decorate));
      this.#open = found.open.map(this.#decorate);
      this.#settledLength = start + found.settled_length;
      this.#formatted = text.length;
      this.#whole = start === 0;
      this.#late = false;
      return PAUSE_MS + (text.length - this.#settledLength) / CHARACTERS_PER_MS;
    } catch (error) {
      this.#late = true;
      this.#restarting ||= start === 0;
      return [400, 413, 422].includes(error.status) ? Infinity : RETRY_MS;
    } finally {
      clearTimeout(timer);
    }
  }
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function withEnding(children, ending) {
  const last = children.at(-1);
  if (!CONTAINERS.has(last?.tag)) return [...children, ending];
  return [...children.slice(0, -1), { ...last, children: withEnding(last.children, ending) }];
}
