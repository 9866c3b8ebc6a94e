import { call, session } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { prefer } from "../lib/preferences.js";
import { toast } from "../lib/toasts.js";
import { ask } from "./dialog.js";
import { keyForm } from "./key-form.js";
import { day, empty, section, table } from "./layout.js";
import { newKeys, showNewKey } from "./new-keys.js";
import { Resource } from "./resource.js";

const listing = new Resource(() => "api/keys");

const NAME = { title: "Name", kind: "name", cell: ({ name }) => h("b", {}, name) };
const RATE = { title: "Requests a minute", cell: ({ per_minute: limit }) => (limit ? number(limit) : "No limit") };
const COLUMNS = [
  NAME,
  RATE,
  { title: "Models", kind: "name", cell: ({ models }) => models.join(", ") || "All" },
  { title: "Reasoning field", cell: (key) => key.reasoning_field ?? "Default" },
  { title: "Created", cell: ({ created }) => day(created) },
  { kind: "actions", cell: buttons },
];

export function keysPage() {
  const action = h("button", { class: "primary small", onclick: add }, icon("plus"), "Add key");
  const configured = listing.data?.configured ?? [];
  return [
    section({ id: "named-keys", title: "Named keys", action, created: (element) => listing.watch(element) },
      newKeys(),
      listing.show(({ keys }) => (keys.length
        ? table("keys", COLUMNS, keys, ({ id }) => id)
        : empty("Give each person or app a key of its own, to limit it, see its usage and revoke it.")))),
    configured.length > 0 && section({ id: "other-keys", title: "Other keys", note: "Generated, or set by flags or settings" },
      table("configured", [NAME, RATE], configured, ({ id }) => id)),
  ];
}

function buttons(key) {
  const button = (text, action) =>
    h("button", { class: "small", "aria-label": `${text} ${key.name}`, onclick: () => action(key) }, text);
  return [button("Edit", edit), button("Replace", replace), button("Revoke", revoke)];
}

function add() {
  const form = keyForm();
  const closing = () => listing.data?.required === false && h("p", {},
    h("b", {}, "This server asks for no key now. "),
    "Once it has one, every client needs a key, and managing it needs the admin key, which is shown next.");
  return change("api/keys", form.values, { title: "Add a key", action: "Add", body: () => [closing(), ...form.view()] });
}

function edit(key) {
  const form = keyForm(key);
  return change("api/keys/edit", form.values, { title: `Edit ${key.name}`, action: "Save", body: form.view });
}

const replace = ({ name }) => change("api/keys/replace", () => ({ name }), {
  title: `Replace ${name}?`, action: "Replace", danger: true,
  body: () => h("p", {}, "The present key stops working, and you get a new one. Its limits, usage and stored responses stay."),
});

const revoke = ({ name }) => change("api/keys/revoke", () => ({ name }), {
  title: `Revoke ${name}?`, action: "Revoke", danger: true,
  body: () => h("p", {}, "It stops working for good, and its stored responses can no longer be read. Its usage stays."),
});

async function change(path, values, question) {
  const reply = await ask({ ...question, submit: () => call(path, { body: values() }) });
  if (!reply) return;
  if (reply.admin_key) {
    prefer("key", reply.admin_key, false);
    // A reading may have been refused before this reply came.
    session.locked = false;
  }
  if (reply.key) showNewKey(reply);
  else reply.warnings.forEach((text) => toast(text));
  await listing.load();
}
