import { h } from "../lib/dom.js";
import { ageOf, currentSample, HISTORY_SECONDS, recentSamples } from "./rates.js";

const SIZE = 100;

/** One field of the samples: a filled line with gaps, or with `sparse` a bar wherever there is a value. */
export function chart({ title, field, format, floor, sparse }) {
  const samples = recentSamples().filter((sample) => sample[field] !== null);
  const top = roundUp(Math.max(floor, ...samples.map((sample) => sample[field])));
  const point = (sample) => [
    (SIZE * (1 - ageOf(sample) / HISTORY_SECONDS)).toFixed(2),
    (SIZE * (1 - sample[field] / top)).toFixed(2),
  ];
  const runs = [...Map.groupBy(samples, ({ run }) => run).values()].map((run) => run.map(point));
  const last = sparse ? samples.at(-1) : currentSample();
  const latest = last ? format(last[field]) : "–";
  return h("figure", { class: "card chart" },
    h("figcaption", {}, h("span", {}, title), h("strong", {}, latest)),
    h("small", { class: "top" }, format(top).replace(".0", "")),
    h("svg", {
      viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none",
      role: "img", "aria-label": `${title} over the last two minutes`,
    },
    h("path", { class: "grid", d: `M0 0H${SIZE}M0 ${SIZE / 2}H${SIZE}M0 ${SIZE}H${SIZE}` }),
    runs.length > 0 && (sparse ? bars(runs.flat()) : line(runs))),
    h("div", { class: "axis" }, h("small", {}, "2 min ago"), h("small", {}, "now")));
}

const bars = (points) =>
  h("path", { class: "bars", d: points.map(([x, y]) => `M${x} ${SIZE}V${y}`).join("") });

function line(runs) {
  const stroke = (points) => `M${points.join("L")}`;
  return [
    h("path", { class: "area", d: runs.map((points) => `${stroke(points)}V${SIZE}H${points[0][0]}Z`).join("") }),
    h("path", { class: "line", d: runs.map(stroke).join("") }),
  ];
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 5, 10].find((step) => step * unit >= value);
}
