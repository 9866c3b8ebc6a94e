// Keys that were just made. Nothing stores them, so they stay until the admin is done or leaves the page.
// Not in a dialog, where a stray Escape would lose them.

import { h } from "../lib/dom.js";
import { focusNext } from "../lib/focus.js";
import { copyButton } from "../lib/widgets.js";
import { warning } from "./layout.js";

const shown = new Map(); // by the key's id

addEventListener("hashchange", () => shown.clear());

export function showNewKey(reply) {
  shown.set(reply.id, { ...shown.get(reply.id), ...reply });
  focusNext(`#new-${CSS.escape(reply.id)} .copy`);
}

export const newKeys = () => h("div", {}, [...shown.values()].map(card));

function card({ id, name, key, admin_key: adminKey, warnings }) {
  return h("section", { class: "card new-key", id: `new-${id}`, key: id, "aria-label": "New key" },
    h("p", {}, "The key of ", h("b", {}, h("bdi", {}, name)), ". Copy it now: it is shown only once."),
    secret("Copy key", key),
    adminKey && [h("p", {}, "The admin key. Copy it too. This tab is now signed in with it."), secret("Copy admin key", adminKey)],
    warnings.map(warning),
    h("button", { class: "small", onclick: () => shown.delete(id) }, "Done"));
}

const secret = (label, text) => h("div", { class: "command secret" }, h("code", {}, text), copyButton(label, () => text));
