import { h } from "../lib/dom.js";
import { bytes, count, rate } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { problem } from "../lib/widgets.js";
import { commandButton, nodePath } from "./commands.js";
import { dotted, figure } from "./layout.js";
import { engineName, offerButton, offerProgress, offerState, ownOffers } from "./offers.js";
import { speedOf } from "./rates.js";
import { cluster } from "./state.js";

const ACTIVITIES = [["unloading", "Unloading"], ["loading", "Loading"], ["pulling", "Downloading"]];
const catalogShown = new Map();

export function nodeCard(node, index) {
  const [tone, state] = stateOf(node);
  const used = node.memory_total - node.memory_free;
  const offers = ownOffers(node);
  const engines = new Set([node.engine, ...node.workers.map((worker) => worker.engine)].map(engineName));
  const command = node.draining ? "Resume" : "Drain";
  return h("section", { class: "card node", key: node.name, "aria-label": node.name, "data-focus": `#node-${index}` },
    h("header", {},
      h("h3", { class: "clipped", id: `node-${index}`, title: node.name }, node.name),
      h("span", { class: `status ${tone}` }, state),
      cluster.now.admin && commandButton(command, `${command} ${node.name}`, { path: nodePath(node, command.toLowerCase()) })),
    h("p", { class: "muted", title: `Tutti ${node.version}` },
      [...engines].map((name) => h("span", { class: "tag" }, name)), node.device),
    h("dl", {},
      figure("Tokens/s", rate(speedOf(node.name))),
      figure("Running", node.running),
      figure("Waiting", node.waiting)),
    node.memory_total > 0 && h("label", { class: "memory" },
      h("span", {}, "Memory for models"),
      h("span", {}, `${bytes(used)} of ${bytes(node.memory_total)}`),
      h("progress", { value: used / node.memory_total })),
    h("ul", { class: "models" }, offers.map((offer) => modelRow(node, offer))),
    catalog(node, node.catalog.filter((offer) => !offers.includes(offer)), !offers.length));
}

function stateOf(node) {
  const { draining, workers, running } = node;
  if (workers.some(({ state }) => state === "stalled")) return ["bad", "Stalled"];
  if (draining) return ["warn", running ? "Draining" : "Drained"];
  if (workers.some(({ state }) => state !== "unloading")) return ["good", "Serving"];
  const activity = ACTIVITIES.find(([state]) => ownOffers(node).some((offer) => offer.state === state));
  return activity ? ["warn", activity[1]] : ["", "No model loaded"];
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
  const engine = offer.engine !== node.engine && engineName(offer.engine);
  return h("li", { key: offer.model, class: offer.state },
    h("div", {},
      h("b", { class: "clipped", title: offer.model }, offer.model),
      h("small", {}, dotted(offerState(node, offer), offer.quantization, engine))),
    offerProgress(offer),
    offerButton(node, offer),
    offer.error && problem(offer.error));
}
