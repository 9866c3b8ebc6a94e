import { h } from "../lib/dom.js";
import { field } from "./layout.js";

const REASONING_FIELDS = ["reasoning_content", "reasoning"];

/** The fields of a new key, or of `key`: their `view`, and their `values` as the routes take them. */
export function keyForm(key) {
  const typed = {
    name: key?.name ?? "",
    rate: String(key?.per_minute ?? ""),
    models: key?.models.join(", ") ?? "",
    reasoning: key?.reasoning_field ?? "",
  };
  const bound = (name) => ({
    id: `key-${name}`, value: typed[name], oninput: ({ target }) => (typed[name] = target.value),
  });
  const text = (name, attrs) =>
    h("input", { ...bound(name), autocomplete: "off", autocapitalize: "none", spellcheck: "false", ...attrs });
  return {
    view: () => [
      !key && field("Name", text("name", { required: true, dir: "auto" }), "The person or app that will use it."),
      field("Requests a minute", text("rate", { type: "number", min: 1, max: 1_000_000, placeholder: "No limit" })),
      field("Models", text("models", { placeholder: "All" }), "Names or patterns such as qwen*, with commas between."),
      field("Reasoning field", h("select", bound("reasoning"),
        h("option", { value: "" }, "Default"),
        REASONING_FIELDS.map((name) => h("option", { value: name }, name))),
      "Where Chat Completions puts reasoning for this key."),
    ],
    values: () => ({
      name: typed.name.trim(),
      per_minute: typed.rate ? Number(typed.rate) : null,
      models: typed.models.split(",").map((pattern) => pattern.trim()).filter(Boolean),
      reasoning_field: typed.reasoning || null,
    }),
  };
}
