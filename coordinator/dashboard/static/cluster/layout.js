// The pieces that the cluster's pages are made of.

import { h } from "../lib/dom.js";
import { number } from "../lib/format.js";

const ROWS_AT_FIRST = 50;
const expanded = new Set();

export const dotted = (...parts) => parts.filter(Boolean).join(" · ");

/** A date or Unix milliseconds as YYYY-MM-DD, in UTC like the coordinator's days. */
export const day = (time) => new Date(time).toISOString().slice(0, 10);

export const empty = (text) => h("p", { class: "card empty" }, text);

export const figure = (label, value) => h("div", {}, h("dt", {}, label), h("dd", {}, value));

export const warning = (text) => h("p", {}, h("span", { class: "status warn" }, text));

export const field = (label, control, hint) =>
  h("div", { class: "form-field" },
    h("label", { for: control.attrs.id }, label), control, hint && h("small", {}, hint));

/** Its heading takes the focus when what had it is gone. */
export const section = ({ id, title, note, action, created }, ...children) =>
  h("section", { class: "part", key: id, "data-focus": `#${id}`, created },
    h("header", {}, h("h2", { id }, title), h("small", {}, note), action),
    ...children);

/** Each column has a `title`, a `cell(row)` and perhaps a `kind`: name, number or actions. */
export function table(name, columns, rows, keyOf) {
  const shown = expanded.has(name) ? rows : rows.slice(0, ROWS_AT_FIRST);
  const head = ({ title, kind }) => h(title ? "th" : "td", { class: kind }, title);
  // On a phone there is no head, and each cell shows its label.
  const cells = (row) => columns.map(({ title, kind, cell }) => h("td", { class: kind, "data-label": title }, cell(row)));
  return h("div", { class: `card listing ${name}` },
    h("table", {},
      h("thead", {}, h("tr", {}, columns.map(head))),
      h("tbody", {}, shown.map((row) => h("tr", { key: keyOf(row) }, cells(row))))),
    rows.length > shown.length &&
      h("button", { class: "quiet", onclick: () => expanded.add(name) }, `Show ${number(rows.length - shown.length)} more`));
}
