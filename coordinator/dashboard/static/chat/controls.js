// The choice of a model, and the controls that its capabilities allow.

import { cluster } from "../cluster/state.js";
import { h } from "../lib/dom.js";
import { icon } from "../lib/icons.js";
import { prefer, preference } from "../lib/preferences.js";
import { toggle } from "../lib/widgets.js";
import { change } from "./store.js";
import { stop } from "./turn.js";

const EFFORT = "Reasoning effort";

const chatModels = () =>
  cluster.models.filter(({ capabilities }) => !capabilities.embedding_size && !capabilities.reranking);

/** A conversation keeps its model, and has none while that is away: no other replaces it. */
export function modelFor({ model: name, messages }) {
  const named = (wanted) => chatModels().find(({ id }) => id === wanted);
  if (messages.length) return named(name);
  return named(name) ?? named(preference("model")) ?? chatModels()[0];
}

export function modelPicker(conversation, model) {
  function onchange({ target }) {
    change(conversation, { model: target.value });
    prefer("model", target.value);
  }
  const option = ({ id }) => h("option", { value: id, key: id }, id);
  const groups = Map.groupBy(chatModels(), ({ loaded }) => (loaded ? "Loaded" : "Loads when asked"));
  const absent = conversation.model ? `${conversation.model} (not available)` : "No model";
  return h("select", { "aria-label": "Model", value: model?.id ?? "", onchange },
    !model && h("option", { value: "", disabled: true, selected: true }, absent),
    [...groups].map(([label, models]) => h("optgroup", { label, key: label }, models.map(option))));
}

function reasoningOf({ id, capabilities }) {
  const { reasoning_efforts: efforts, default_reasoning_effort: usual } = capabilities;
  const effort = [preference(`effort.${id}`), usual, efforts[0]].find((e) => efforts.includes(e));
  const switched = preference(`thinking.${id}`) ?? (usual === "none" ? "off" : "on");
  return { efforts, effort, thinking: capabilities.reasoning_toggleable ? switched === "on" : undefined };
}

export function requestOptions({ temperature, max_tokens }, model) {
  const { effort, thinking } = reasoningOf(model);
  const reasoning_effort = thinking === false ? undefined : effort;
  return { temperature, max_tokens, reasoning_effort, enable_thinking: thinking };
}

export function controls(conversation, model) {
  const { efforts, effort, thinking } = reasoningOf(model);
  const switchThinking = () => prefer(`thinking.${model.id}`, thinking ? "off" : "on");
  function switchBrowsing() {
    if (conversation.browse) stop(conversation.id);  // or a running reply would browse on
    change(conversation, { browse: !conversation.browse });
  }
  const level = (name) =>
    h("label", { key: `${model.id} ${name}` },
      h("input", {
        type: "radio", name: "effort", class: "unseen", checked: name === effort,
        onchange: () => prefer(`effort.${model.id}`, name),
      }),
      name[0].toUpperCase() + name.slice(1));
  return h("div", { class: "controls" },
    thinking !== undefined && toggle("Think", thinking, switchThinking),
    efforts.length > 0 && thinking !== false &&
      h("div", { class: "levels", role: "radiogroup", "aria-label": EFFORT, title: EFFORT },
        icon("thought"), efforts.map(level)),
    model.capabilities.builtin_tools.length > 0 &&
      toggle("Browse", Boolean(conversation.browse), switchBrowsing));
}
