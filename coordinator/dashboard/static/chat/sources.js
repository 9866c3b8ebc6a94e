import { h } from "../lib/dom.js";
import { hostOf } from "../lib/format.js";
import { externalLink } from "../lib/widgets.js";
import { answerOf, resultsOf } from "./conversation.js";

/** gpt-oss cites the page at a cursor as `【3†L5-L9】`. */
export const CITATION = /【\d+†[^】]{0,200}】/g;

export function citedBy(citation, visits) {
  const visit = visits[parseInt(citation.slice(1))];
  const url = String(visit?.url ?? "").replace(/^view-source:/, "");
  return visit && { url, host: hostOf(url), title: visit.title ?? visit.query };
}

/** The answer as Markdown that stands on its own. */
export const portableAnswer = (reply, visits) =>
  answerOf(reply).replace(CITATION, (citation) => {
    const page = citedBy(citation, visits);
    return page?.host ? ` ([${page.host}](<${page.url}>))` : citation;
  });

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
