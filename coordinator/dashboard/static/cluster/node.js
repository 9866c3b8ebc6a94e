import { h } from "../lib/dom.js";
import { bytes, count, loadProgress, number, rate } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { problem } from "../lib/widgets.js";
import { nodeCommand } from "./commands.js";
import { cluster } from "./state.js";

const ENGINES = { mlx: "MLX", llamacpp: "llama.cpp" };
const COMMANDS = { loaded: "Unload", on_disk: "Load", absent: "Pull" };
const ACTIVITIES = { loading: "Loading", pulling: "Pulling" };
const catalogShown = new Map();

const engineName = (engine) => ENGINES[engine] ?? engine;

export function nodeCard(node) {
  const [tone, state] = stateOf(node);
  const used = node.memory_total - node.memory_free;
  const inProgress = (offer) => offer.state === "pulling" || offer.error;
  const offers = [...node.offers, ...node.catalog.filter(inProgress)];
  const engines = new Set([node.engine, ...node.workers.map((worker) => worker.engine)].map(engineName));
  const figure = (value, label) => h("div", {}, h("dt", {}, label), h("dd", {}, value));
  return h("section", { class: "card node", key: node.name, "aria-label": node.name },
    h("header", {},
      h("h3", { class: "clipped" }, node.name),
      h("span", { class: `status ${tone}` }, state),
      cluster.now.admin && nodeCommand(node, node.draining ? "Resume" : "Drain")),
    h("p", { class: "muted", title: `Tutti ${node.version}` },
      [...engines].map((name) => h("span", { class: "tag" }, name)), node.device),
    h("dl", {},
      figure(rate(cluster.speeds.get(node.name) ?? 0), "Tokens/s"),
      figure(node.running, "Running"),
      figure(node.waiting, "Waiting")),
    node.memory_total > 0 && h("label", { class: "memory" },
      h("span", {}, "Memory for models"),
      h("span", {}, `${bytes(used)} of ${bytes(node.memory_total)}`),
      h("progress", { value: used / node.memory_total })),
    h("ul", { class: "models" }, offers.map((offer) => modelRow(node, offer))),
    catalog(node, node.catalog.filter((offer) => !inProgress(offer)), !offers.length));
}

function stateOf({ draining, workers, running }) {
  if (workers.some((worker) => worker.state === "stalled")) return ["bad", "Stalled"];
  if (draining) return ["warn", running ? "Draining" : "Drained"];
  return workers.length ? ["good", "Serving"] : ["", "No model loaded"];
}

function catalog(node, offers, openAtFirst) {
  const open = catalogShown.get(node.name) ?? openAtFirst;
  const fitFirst = offers.toSorted((a, b) => b.fits - a.fits);
  return offers.length > 0 && h("div", { class: "step" },
    h("button", { "aria-expanded": open, onclick: () => catalogShown.set(node.name, !open) },
      `${count(offers.length, "model")} to pull`, icon("chevron")),
    open && h("ul", { class: "models catalog" }, fitFirst.map((offer) => modelRow(node, offer))));
}

function modelRow(node, offer) {
  const command = (offer.fits || offer.state === "loaded") && COMMANDS[offer.state];
  const { pulled_bytes: done, pull_total_bytes: total } = offer;
  const activity = ACTIVITIES[offer.state];
  const value = offer.load_fraction ?? (total ? done / total : null);
  const engine = offer.engine !== node.engine && engineName(offer.engine);
  return h("li", { key: offer.model, class: offer.state },
    h("div", {},
      h("b", { class: "clipped", title: offer.model }, offer.model),
      h("small", {}, describe(offer, node.workers.find(({ model }) => model === offer.model), engine))),
    activity && value === null && h("span", { class: "spinner" }),
    cluster.now.admin && command && nodeCommand(node, command, offer.model),
    activity && value !== null && h("progress", { "aria-label": `${activity} ${offer.model}`, value }),
    offer.error && problem(offer.error));
}

function describe(offer, worker, engine) {
  const { state, quantization, memory_need: need, pulled_bytes: done, pull_total_bytes: total } = offer;
  if (state === "pulling" && total) return `Pulling · ${bytes(done)} of ${bytes(total)}`;
  if (ACTIVITIES[state] && !worker) return [ACTIVITIES[state], loadProgress(offer), engine].filter(Boolean).join(" · ");
  const details = worker
    ? [`${worker.running} of ${count(worker.slots, "slot")}`, `context ${number(worker.context)}`]
    : [state === "on_disk" && "On disk", need && `needs ${bytes(need)}`, !offer.fits && "does not fit"];
  return [...details, quantization, engine].filter(Boolean).join(" · ");
}
