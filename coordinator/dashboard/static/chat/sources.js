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

/** The text with its citations as Markdown links. */
export const withLinks = (text, visits) =>
  text.replace(CITATION, (citation) => {
    const page = citedBy(citation, visits);
    return page?.host ? ` ([${page.host}](<${page.url}>))` : citation;
  });

/** The answer as Markdown that stands on its own. */
export const portableAnswer = (reply, visits) => withLinks(answerOf(reply), visits);

/** The pages that a reply could open and read, or if it tried none, those that its searches found. */
export function sourcesOf(reply) {
  const results = resultsOf([reply]);
  // gpt-oss also scrolls through a search's results with `open`.
  const tried = results.filter(({ action, visit }) => ["open", "read"].includes(action) && visit?.kind !== "search");
  const searched = results.filter(({ action }) => action === "search");
  const reads = (url) => tried.filter(({ action, target }) => action === "read" && target === url);
  const unreadable = ({ url }) => reads(url).length > 0 && reads(url).every(({ failed }) => failed);
  const found = tried.length ? results.filter((each) => tried.includes(each) || each.action === "find") : searched;
  const sources = found.flatMap((result) => result.sources).filter((source) => !unreadable(source));
  return [...new Map(sources.map((source) => [source.url, source])).values()];
}

export function sourceList(reply) {
  const sources = sourcesOf(reply);
  return sources.length > 0 && h("ul", { class: "sources", "aria-label": "Sources" },
    sources.map(({ url, title }) =>
      h("li", {}, externalLink(url, { title: url },
        h("b", { class: "clipped", dir: "auto" }, title || url), h("small", { class: "clipped" }, hostOf(url))))));
}
