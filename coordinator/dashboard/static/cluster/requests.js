import { h } from "../lib/dom.js";
import { duration, number } from "../lib/format.js";
import { commandButton } from "./commands.js";
import { cluster } from "./state.js";

const SHOWN = 50;
const COLUMNS = ["Phase", "Model", "Node", "Prompt", "Generated", "Time"];

export function requestTable() {
  const { requests, now } = cluster;
  if (!requests.length) {
    return h("p", { class: "card empty" }, now.admin ? "No request is running." : "None of yours is running.");
  }
  return h("div", { class: "card requests" },
    h("table", {},
      h("thead", {}, h("tr", {}, COLUMNS.map((name) => h("th", {}, name)), h("td", {}))),
      h("tbody", {}, requests.slice(0, SHOWN).map(row))),
    requests.length > SHOWN && h("p", { class: "empty" }, `and ${number(requests.length - SHOWN)} more`));
}

function row({ id, trace_id, phase, model, node, moves, prompt_tokens, completion_tokens, seconds }) {
  const tone = { queued: "", moving: "warn" }[phase] ?? "good";
  return h("tr", { key: id, title: trace_id },
    h("td", {}, h("span", { class: `status ${tone}` }, phase)),
    h("td", {}, model),
    h("td", {}, node ?? "–", moves > 0 && h("span", { class: "moved" }, "moved")),
    h("td", {}, prompt_tokens ? number(prompt_tokens) : "–"),
    h("td", {}, completion_tokens ? number(completion_tokens) : "–"),
    h("td", {}, duration(seconds)),
    h("td", {}, commandButton("Cancel", `Cancel ${trace_id}`, `api/requests/${id}/cancel`)));
}
