import { h } from "../lib/dom.js";
import { duration, number } from "../lib/format.js";
import { commandButton } from "./commands.js";
import { empty, table } from "./layout.js";
import { cluster } from "./state.js";

const TONES = { queued: "", moving: "warn" };

const tokens = (value) => (value ? number(value) : "–");

const COLUMNS = [
  { title: "Phase", cell: ({ phase, trace_id }) => h("span", { class: `status ${TONES[phase] ?? "good"}`, title: trace_id }, phase) },
  { title: "Model", kind: "name", cell: ({ model }) => model },
  { title: "Node", kind: "name", cell: ({ node, moves }) => [node ?? "–", moves > 0 && h("span", { class: "moved" }, "moved")] },
  { title: "Key", kind: "name", cell: ({ key }) => key },
  { title: "Prompt", kind: "number", cell: (request) => tokens(request.prompt_tokens) },
  { title: "Generated", kind: "number", cell: (request) => tokens(request.completion_tokens) },
  { title: "Time", kind: "number", cell: ({ seconds }) => duration(seconds) },
  { kind: "actions", cell: ({ id, trace_id }) => commandButton("Cancel", `Cancel ${trace_id}`, { path: `api/requests/${id}/cancel` }) },
];

export function requestTable() {
  const { requests, now } = cluster;
  if (!requests.length) return empty(now.admin ? "No request is running." : "None of yours is running.");
  return table("requests", COLUMNS, requests, ({ id }) => id);
}
