// Strokes on a grid of 20.

import { h } from "./dom.js";

const ring = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;
const box = (x, y, w, t) =>
  `M${x + 2} ${y}h${w - 4}q2 0 2 2v${t - 4}q0 2-2 2h${4 - w}q-2 0-2-2v${4 - t}q0-2 2-2`;

const PATHS = {
  alert: `${ring(10, 10, 7.5)}M10 6v4.5M10 13.6v.1`,
  attach: "M15.5 9.5l-5.6 5.6a3.6 3.6 0 0 1-5.1-5.1l6-6a2.4 2.4 0 0 1 3.4 3.4l-6 6a1.2 1.2 0 0 1-1.7-1.7l5.2-5.2",
  back: "M12 5.5l-4.5 4.5 4.5 4.5",
  check: "M4.5 10.5l3.5 3.5 7.5-8",
  chevron: "M8 5.5l4.5 4.5-4.5 4.5",
  close: "M5 5l10 10M15 5l-10 10",
  cluster: `${box(3, 3, 14, 6)}${box(3, 11, 14, 6)}M6 6h.1M6 14h.1`,
  copy: `${box(7, 7, 10, 10)}M13 4.5q-.3-1.5-2-1.5h-6q-2 0-2 2v6q0 1.7 1.5 2`,
  dark: "M16.5 12a7 7 0 1 1-8.5-8.5a6.5 6.5 0 0 0 8.5 8.5",
  down: "M10 4v12M5 11l5 5 5-5",
  edit: "M4 16l.7-3.4 8.6-8.6a1.9 1.9 0 0 1 2.7 2.7l-8.6 8.6zM12 5.3l2.7 2.7",
  export: "M10 3v9.5M6 8.5l4 4 4-4M3.5 13.5v1q0 2 2 2h9q2 0 2-2v-1",
  globe: `${ring(10, 10, 7.5)}M2.5 10h15M10 2.5q-6.5 7.5 0 15q6.5-7.5 0-15`,
  import: "M10 12.5v-9.5M6 7l4-4 4 4M3.5 13.5v1q0 2 2 2h9q2 0 2-2v-1",
  key: `${ring(6.5, 13.5, 3.5)}M9 11l7.5-7.5M14 6l2.5 2.5`,
  light: `${ring(10, 10, 3.2)}M10 2v1.5M10 16.5v1.5M2 10h1.5M16.5 10h1.5
    M4.3 4.3l1.1 1.1M14.6 14.6l1.1 1.1M4.3 15.7l1.1-1.1M14.6 5.4l1.1-1.1`,
  menu: "M3.5 6h13M3.5 10h13M3.5 14h13",
  moved: "M3 7h13M13 4l3 3-3 3M17 13h-13M7 10l-3 3 3 3",
  note: "M4 5h12M4 8.5h12M4 12h12M4 15.5h7",
  page: `${box(4, 2.5, 12, 15)}M7 7h6M7 10h6M7 13h3`,
  plus: "M10 4v12M4 10h12",
  retry: "M16 10a6 6 0 1 1-2-4.5l2 2M16 3.5v4h-4",
  search: `${ring(9, 9, 5.5)}M13 13l4 4`,
  send: "M10 16v-12M5 9l5-5 5 5",
  sliders: `M3 6.5h7M14 6.5h3M3 13.5h3M10 13.5h7${ring(12, 6.5, 2)}${ring(8, 13.5, 2)}`,
  stop: box(5.5, 5.5, 9, 9),
  system: `${box(2.5, 3.5, 15, 10)}M7 17h6M10 13.5v3.5`,
  thought: "M7.5 14q0-1.5-1.2-2.8a5 5 0 1 1 7.4 0q-1.2 1.3-1.2 2.8zM8.3 17h3.4",
  trash: "M4 6h12M8 6v-2.5h4v2.5M5.5 6l.7 10.5h7.6l.7-10.5",
};

export const icon = (name) =>
  h("svg", { class: `icon ${name}-icon`, viewBox: "0 0 20 20", "aria-hidden": true },
    h("path", { d: PATHS[name] }));

export const logo = () => h("img", { class: "logo", src: "favicon.ico", alt: "" });
