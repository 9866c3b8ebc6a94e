import { h } from "../lib/dom.js";
import { hostOf } from "../lib/format.js";
import { externalLink } from "../lib/widgets.js";
import { resultsOf } from "./conversation.js";

/** The pages that a reply opened, or if it opened none, those that its searches found. */
export function sourcesOf(reply) {
  const results = resultsOf([reply]);
  const opened = results.filter(({ action }) => action !== "search").flatMap((r) => r.sources);
  const sources = opened.length ? opened : results.flatMap((r) => r.sources);
  return [...new Map(sources.map((source) => [source.url, source])).values()];
}

export function sourceList(reply) {
  const sources = sourcesOf(reply);
  return sources.length > 0 && h("ul", { class: "sources", "aria-label": "Sources" },
    sources.map(({ url, title }) =>
      h("li", {}, externalLink(url, { title: url },
        h("b", { class: "clipped" }, title || url), h("small", { class: "clipped" }, hostOf(url))))));
}
