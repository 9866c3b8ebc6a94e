import { h } from "../lib/dom.js";
import { count, duration, number, rate } from "../lib/format.js";
import { sum } from "../lib/math.js";
import { iconButton, problem } from "../lib/widgets.js";
import { chart } from "./chart.js";
import { joinHelp, nextStep } from "./join.js";
import { empty, figure, section, warning } from "./layout.js";
import { nodeCard } from "./node.js";
import { requestTable } from "./requests.js";
import { cluster } from "./state.js";

export function overviewPage() {
  const { now, requests, departed } = cluster;
  // Requests outlast the last node, since they wait for another.
  const inUse = now.nodes.length || requests.length || departed.size;
  return [notices(now), inUse ? overview(now) : h("div", { class: "welcome" }, nextStep())];
}

function notices({ warnings, refusals, coordinator, time }) {
  return h("div", { class: "warnings" },
    coordinator.store === "redis-down" && problem("Redis cannot be reached. This coordinator serves on by itself."),
    warnings.map(warning),
    refusals.map(({ node, address, reason }) => problem(`Refused ${node || "a node"} at ${address}: ${reason}`)),
    [...cluster.departed].map(([name, since]) =>
      h("div", { class: "departed", key: name },
        h("span", { class: "status warn" }, `${name} left ${duration(Math.max(Math.round(time - since), 1))} ago`),
        iconButton("close", `Dismiss ${name}`, () => cluster.departed.delete(name)))));
}

function overview({ nodes, queued, totals }) {
  const cached = totals.prompt_tokens ? `${number((100 * totals.cached_tokens) / totals.prompt_tokens)}%` : "–";
  const workers = nodes.flatMap((node) => node.workers).filter(({ state }) => state !== "unloading");
  const loaded = new Set(workers.map(({ model }) => model)).size;
  return h("div", { class: "overview" },
    h("dl", { class: "card totals" },
      figure("Running", number(sum(nodes.map((node) => node.running)))),
      figure("Queued", number(sum([...Object.values(queued), ...nodes.map((node) => node.waiting)]))),
      figure("Requests ended", number(totals.requests)),
      figure("Prompt cached", cached),
      figure("Failovers", number(totals.failovers))),
    h("div", { class: "charts" },
      chart({ title: "Tokens per second", field: "speed", format: rate, floor: 10 }),
      chart({ title: "Time to first token", field: "firstToken", format: duration, floor: 0.1, sparse: true })),
    section({ id: "nodes", title: "Nodes", note: `${nodes.length} joined · ${count(loaded, "model")} loaded` },
      nodes.length
        ? h("div", { class: "nodes" }, nodes.map(nodeCard))
        : empty("No node is connected. Requests wait a while for one to join.")),
    section({ id: "requests", title: "Requests" }, requestTable()),
    section({ id: "join", title: "Add a node" }, joinHelp()));
}
