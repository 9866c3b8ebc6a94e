import { dropDrafts } from "../chat/drafts.js";
import { folded, matches } from "../chat/search.js";
import { conversations, forget, save } from "../chat/store.js";
import { isRunning, stop } from "../chat/turn.js";
import { h } from "../lib/dom.js";
import { toast } from "../lib/toasts.js";
import { iconButton } from "../lib/widgets.js";

const PAGE = 60;
const DAY_MS = 86_400_000;
let typed = "";
let limit = PAGE;

export function conversationList(openId) {
  const query = folded(typed);
  const listed = [...conversations.values()].filter((each) => !query || matches(each, query));
  listed.sort((a, b) => b.updated - a.updated);
  const midnight = new Date().setHours(0, 0, 0, 0);
  const groups = Map.groupBy(listed.slice(0, limit), ({ updated }) => period(midnight - updated));
  const searchable = conversations.size > 0 || typed;
  return h("div", { class: "conversations" },
    searchable && h("input", {
      type: "search", placeholder: "Search", "aria-label": "Search conversations", dir: "auto",
      value: typed, oninput: ({ target }) => (typed = target.value),
    }),
    !listed.length && h("p", { class: "muted" },
      query ? "Nothing matches." : "Conversations are kept in this browser."),
    h("div", {}, [...groups].map(([name, group]) =>
      h("section", { key: name },
        h("h2", {}, name),
        h("ul", {}, group.map((conversation) => entry(conversation, openId)))))),
    listed.length > limit && h("button", { class: "quiet", onclick: () => (limit += PAGE) }, "Show more"));
}

function period(beforeMidnight) {
  if (beforeMidnight <= 0) return "Today";
  if (beforeMidnight <= DAY_MS) return "Yesterday";
  return beforeMidnight <= 7 * DAY_MS ? "Last 7 days" : "Earlier";
}

function entry(conversation, openId) {
  const { id } = conversation;
  const title = conversation.title || "Untitled";
  function remove() {
    stop(id);
    forget(id);
    const restoreDrafts = dropDrafts(id);
    if (id === openId) location.hash = "#/";
    toast(`Deleted “${title}”.`, () => [save(conversation), restoreDrafts()]);
  }
  return h("li", { key: id },
    h("a", { class: "row", href: `#/chat/${id}`, "aria-current": id === openId ? "page" : null },
      isRunning(id) && h("span", { class: "spinner" }),
      h("span", { class: "clipped", dir: "auto" }, title)),
    iconButton("trash", `Delete ${title}`, remove));
}
