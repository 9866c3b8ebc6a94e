import { h } from "../lib/dom.js";
import { count, duration, number, rate } from "../lib/format.js";
import { iconButton, problem } from "../lib/widgets.js";
import { setTitle } from "../shell/route.js";
import { menuButton } from "../shell/sidebar.js";
import { chart } from "./chart.js";
import { joinHelp, nextStep } from "./join.js";
import { nodeCard } from "./node.js";
import { requestTable } from "./requests.js";
import { cluster } from "./state.js";

export function clusterView() {
  setTitle("Cluster");
  const { now } = cluster;
  return h("div", { class: "cluster", key: "cluster", "data-stale": Boolean(cluster.error) },
    h("header", { class: "bar" }, menuButton(), h("h1", {}, "Cluster")),
    h("div", { class: "page" },
      now && notices(now),
      now?.nodes.length ? overview(now) : h("div", { class: "welcome" }, nextStep())));
}

function notices({ warnings, refusals, coordinator, time }) {
  return h("div", { class: "warnings" },
    coordinator.store === "redis-down" && problem("Redis cannot be reached. This coordinator serves on by itself."),
    warnings.map((text) => h("p", {}, h("span", { class: "status warn" }, text))),
    refusals.map(({ node, address, reason }) => problem(`Refused ${node || "a node"} at ${address}: ${reason}`)),
    [...cluster.departed].map(([name, since]) =>
      h("div", { class: "departed", key: name },
        h("span", { class: "status warn" }, `${name} left ${duration(Math.max(Math.round(time - since), 1))} ago`),
        iconButton("close", `Dismiss ${name}`, () => cluster.departed.delete(name)))));
}

function overview({ nodes, queued, totals }) {
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const cached = totals.prompt_tokens ? `${number((100 * totals.cached_tokens) / totals.prompt_tokens)}%` : "–";
  const figure = (label, value) => h("div", {}, h("dt", {}, label), h("dd", {}, value));
  const loaded = new Set(nodes.flatMap((node) => node.models)).size;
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
    h("h2", {}, "Nodes", h("small", {}, `${nodes.length} joined · ${count(loaded, "model")} loaded`)),
    h("div", { class: "nodes" }, nodes.map(nodeCard)),
    h("h2", {}, "Requests"),
    requestTable(),
    h("h2", {}, "Add a node"),
    joinHelp());
}
