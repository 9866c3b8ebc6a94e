import { call } from "../lib/api.js";
import { redraw } from "../lib/dom.js";
import { problem } from "../lib/widgets.js";
import { cluster } from "./state.js";

const REFRESH_MS = 5000;

/** The answer of a route that only one page needs. `path` is a function. */
export class Resource {
  data = null;
  #error = "";
  #latest = 0;
  #path;

  constructor(path) {
    this.#path = path;
  }

  /** Keeps it fresh for as long as `element` is in the page. */
  async watch(element) {
    await this.load();
    const timer = setInterval(() => {
      if (!element.isConnected) clearInterval(timer);
      else if (!document.hidden && !cluster.error) this.load();
    }, REFRESH_MS);
  }

  async load() {
    const turn = ++this.#latest;
    const [data, error] = await call(this.#path()).then((data) => [data, ""], ({ message }) => [null, message]);
    if (turn !== this.#latest) return;
    this.data = data;
    this.#error = error;
    redraw();
  }

  /** `view(data)`, or why there is none. */
  show(view) {
    return this.data ? view(this.data) : this.#error && problem(this.#error);
  }
}
