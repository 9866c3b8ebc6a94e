// The models on every node's disk, and those on their way there.

import { h } from "../lib/dom.js";
import { bytes, count } from "../lib/format.js";
import { sum } from "../lib/math.js";
import { problem } from "../lib/widgets.js";
import { day, dotted, empty, section, table } from "./layout.js";
import { engineName, offerButton, offerProgress, offerState, ownOffers } from "./offers.js";
import { cluster } from "./state.js";

const COLUMNS = [
  { title: "Model", kind: "name", cell: ({ offer }) => [h("b", {}, offer.model), offer.program && h("small", {}, ` from ${offer.program}`)] },
  { title: "Node", kind: "name", cell: ({ node }) => node.name },
  { title: "Size", kind: "number", cell: ({ offer }) => (offer.size_bytes ? bytes(offer.size_bytes) : "–") },
  { title: "Format", cell: ({ offer }) => dotted(engineName(offer.engine), offer.quantization) },
  { title: "Modified", cell: ({ offer }) => (offer.modified ? day(1000 * offer.modified) : "–") },
  { title: "State", kind: "state", cell: state },
  { kind: "actions", cell: ({ node, offer }) => offerButton(node, offer) },
];

export function modelsPage() {
  const { nodes } = cluster.now;
  const onDisk = nodes.flatMap((node) => node.offers);
  const rows = nodes
    .flatMap((node) => ownOffers(node).map((offer) => ({ node, offer })))
    .sort((a, b) => a.offer.model.localeCompare(b.offer.model));
  const note = dotted(count(onDisk.length, "model"), bytes(sum(onDisk.map((offer) => offer.size_bytes))));
  return section({ id: "disk", title: "Models on disk", note },
    rows.length
      ? table("disk", COLUMNS, rows, ({ node, offer }) => JSON.stringify([node.name, offer.model]))
      : empty("No node has a model on its disk."),
    h("p", { class: "muted footnote" },
      "A node’s card in the overview lists the models to pull. To delete one, run ",
      h("code", {}, "runner rm MODEL"), " on its machine."));
}

function state({ node, offer }) {
  return [
    h("span", {}, dotted(offer.state === "loaded" && "Loaded", offerState(node, offer))),
    offerProgress(offer),
    offer.error && problem(offer.error),
  ];
}
