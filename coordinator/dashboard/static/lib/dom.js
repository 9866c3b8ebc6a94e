// Views are functions that describe elements. Each frame changes only what differs from the last.
// Strings always become text nodes, so nothing here can turn text into markup.

import { keepingFocus } from "./focus.js";

const NAMESPACES = { svg: "http://www.w3.org/2000/svg", math: "http://www.w3.org/1998/Math/MathML" };
const described = new WeakMap();
let draw = null;
let due = false;

/**
 * Besides attributes, `attrs` takes `on…` handlers, `value`, a `key` that tells siblings apart,
 * and `created`, which is called with the element once it is in the page.
 */
export function h(tag, attrs, ...children) {
  // An absent child keeps its place, so that its siblings keep theirs, and their focus.
  return { tag, attrs, children: children.flat(2).map((child) => (child === 0 ? "0" : child || "")) };
}

export function mount(root, view) {
  draw = () => keepingFocus(() => patch(root, [view() ?? ""]));
  redraw();
}

export function redraw() {
  if (due || !draw) return;
  due = true;
  requestAnimationFrame(() => {
    due = false;
    draw();
  });
}

function patch(parent, children) {
  let next = parent.firstChild;
  for (const child of children) {
    const key = child.attrs?.key;
    const kept = key === undefined ? next : findKey(next, key);
    if (kept && fits(kept, child)) {
      while (next !== kept) next = remove(next);
      update(kept, child);
      next = kept.nextSibling;
    } else {
      const inserted = key !== undefined && keyOf(next) !== undefined;
      parent.insertBefore(create(parent, child), next);
      if (next && !inserted) next = remove(next);
    }
  }
  while (next) next = remove(next);
}

const keyOf = (node) => described.get(node)?.attrs.key;

function findKey(node, key) {
  while (node && keyOf(node) !== key) node = node.nextSibling;
  return node;
}

function fits(node, child) {
  return described.get(node)?.tag === child.tag && keyOf(node) === child.attrs?.key;
}

function remove(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function create(parent, child) {
  if (!child.tag) return document.createTextNode(child);
  const element = document.createElementNS(NAMESPACES[child.tag] ?? parent.namespaceURI, child.tag);
  update(element, child);
  if (child.attrs.created) queueMicrotask(() => child.attrs.created(element));
  return element;
}

function update(node, child) {
  if (!child.tag) return updateText(node, String(child));
  const before = described.get(node);
  if (before === child) return;
  described.set(node, child);
  patch(node, child.children);
  for (const name in { ...before?.attrs, ...child.attrs }) {
    const value = child.attrs[name];
    if (value !== before?.attrs[name] || name === "value") setAttribute(node, name, value);
  }
}

function updateText(node, text) {
  if (node.data === text) return;
  // Appending keeps a selection in the text that was there.
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}

function setAttribute(element, name, value) {
  if (name === "key" || name === "created") return;
  if (name.startsWith("on")) {
    element[name] = value && ((event) => void Promise.resolve(handle(value, event)).finally(redraw));
  } else if (name === "value" && value !== undefined && element.localName !== "option") {
    if (element.value !== value) element.value = value;
  } else if (typeof value === "boolean" && !name.startsWith("aria-")) {
    element.toggleAttribute(name, value);
  } else if (value === undefined || value === null) {
    element.removeAttribute(name);
  } else {
    element.setAttribute(name, value);
  }
}

function handle(handler, event) {
  redraw();
  return handler(event);
}
