import { nextStep } from "../cluster/join.js";
import { cluster } from "../cluster/state.js";
import { h } from "../lib/dom.js";
import { isTouchScreen } from "../lib/focus.js";
import { count, number } from "../lib/format.js";
import { logo } from "../lib/icons.js";
import { iconButton } from "../lib/widgets.js";
import { route, setTitle } from "../shell/route.js";
import { menuButton } from "../shell/sidebar.js";
import { branchOf } from "./branches.js";
import { composer, composerEditor } from "./composer.js";
import { modelFor, modelPicker } from "./controls.js";
import { settings } from "./settings.js";
import { blank, conversations } from "./store.js";
import { thread } from "./thread.js";
import { exportMarkdown } from "./transcript.js";

export function chatView() {
  const conversation = conversations.get(route().id) ?? blank;
  const branch = branchOf(conversation);
  const model = modelFor(conversation);
  const begun = conversation !== blank;
  setTitle(conversation.title);
  return h("div", {
    class: begun ? "chat" : "chat blank", key: conversation.id,
    "data-focus": isTouchScreen() ? ".scroller" : "#message", ...composerEditor(conversation).dropZone(),
  },
  h("header", { class: "bar" },
    menuButton(),
    modelPicker(conversation, model),
    settings(conversation),
    begun && iconButton("export", "Export as Markdown", () => exportMarkdown(conversation))),
  begun ? thread(conversation, branch, model) : welcome(model),
  (begun || model) && composer(conversation, branch, model));
}

function welcome(model) {
  if (!model) return h("div", { class: "welcome" }, nextStep());
  const serving = cluster.now.nodes.filter((node) => node.models.includes(model.id)).length;
  const place = serving ? `Loaded on ${count(serving, "node")}` : "Loads with your first message";
  return h("div", { class: "welcome" },
    logo(),
    h("h1", {}, model.id),
    h("p", { class: "muted" }, `${place} · context of ${number(model.context_length)} tokens`));
}
