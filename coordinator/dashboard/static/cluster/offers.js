// An offer is a model that a node has or can pull: its state in words, and what an admin can do to it.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { bytes, count, duration, loadProgress, number } from "../lib/format.js";
import { commandButton, nodePath } from "./commands.js";
import { ask } from "./dialog.js";
import { dotted } from "./layout.js";
import { cluster } from "./state.js";

const ENGINES = { mlx: "MLX", llamacpp: "llama.cpp" };
const ACTIVITIES = { loading: "Loading", unloading: "Unloading", pulling: "Pulling" };
// A button stays while its command is under way, and so keeps the focus.
const COMMANDS = {
  absent: { text: "Pull", verb: "pull", needsRoom: true },
  pulling: { text: "Stop", verb: "stop-pull", label: "Stop the pull of" },
  on_disk: { text: "Load", verb: "load", needsRoom: true },
  loading: { text: "Load", verb: "load", busy: true },
  loaded: { text: "Unload", verb: "unload" },
  unloading: { text: "Unload", verb: "unload", busy: true },
};

const listed = (names, type) => new Intl.ListFormat("en", { type }).format(names);

export const engineName = (engine) => ENGINES[engine] ?? engine;

/** Those on its disk, and those that it is pulling or has failed to. */
export const ownOffers = (node) =>
  [...node.offers, ...node.catalog.filter(({ state, error }) => state === "pulling" || error)];

export function offerState(node, offer) {
  const { state, memory_need: need, pulled_bytes: done, pull_total_bytes: total, expires } = offer;
  const worker = node.workers.find(({ model }) => model === offer.model);
  if (state === "unloading") {
    return dotted("Unloading", worker?.running && `finishing ${count(worker.running, "request")}`);
  }
  if (ACTIVITIES[state]) {
    const progress = total ? `${bytes(done)} of ${bytes(total)}` : loadProgress(offer).replace(/^loading ?/, "");
    return dotted(ACTIVITIES[state], progress);
  }
  if (!worker) return dotted(state === "on_disk" && "On disk", need && `needs ${bytes(need)}`, !offer.fits && "does not fit");
  const idle = expires && !worker.running && `unloads in ${duration(Math.max(Math.round(expires - cluster.now.time), 1))}`;
  return dotted(`${worker.running} of ${count(worker.slots, "slot")}`, `context ${number(worker.context)}`, idle);
}

/** A bar, or a spinner if the node cannot tell how far it is. */
export function offerProgress({ model, state, load_fraction: fraction, pulled_bytes: done, pull_total_bytes: total }) {
  if (!ACTIVITIES[state]) return null;
  const value = fraction ?? (total ? done / total : null);
  if (value === null) return h("span", { class: "spinner" });
  return h("progress", { "aria-label": `${ACTIVITIES[state]} ${model}`, value });
}

export function offerButton(node, { model, state, fits }) {
  const { text, verb, label = text, needsRoom, busy } = COMMANDS[state] ?? {};
  if (!cluster.now.admin || !verb || (needsRoom && !fits)) return null;
  const confirm = () => verb !== "load" || confirmLoad(node.name, model);
  return commandButton(text, `${label} ${model} on ${node.name}`, { path: nodePath(node, verb), body: { model }, busy, confirm });
}

async function confirmLoad(nodeName, model) {
  // Read anew: a request may have loaded something since the page last looked.
  const node = (await call("api/cluster")).nodes.find(({ name }) => name === nodeName);
  const offer = node?.offers.find((each) => each.model === model);
  const effect = offer?.state === "on_disk" && displacement(node, offer);
  if (!effect) return true;
  const inUse = node.workers.filter((worker) => worker.running && offer.displaces.includes(worker.model));
  return ask({
    title: `Load ${model} on ${nodeName}?`,
    action: "Unload and load",
    body: () => [
      h("p", {}, `It needs ${bytes(offer.memory_need)}, and ${bytes(node.memory_free)} is free. To make room, ${effect}.`),
      inUse.map((worker) => h("p", { class: "muted" }, `${worker.model} is in use, and can make room only once it is idle.`)),
    ],
  });
}

function displacement({ models, memory_free: free }, { displaces, memory_need: need }) {
  if (displaces.length) return `this unloads ${listed(displaces, "conjunction")}`;
  // A node of the first release does not say which.
  return need > free && models.length > 0 && `this may unload ${listed(models, "disjunction")}`;
}
