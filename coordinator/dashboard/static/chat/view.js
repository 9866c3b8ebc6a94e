import { nextStep } from "../cluster/join.js";
import { cluster } from "../cluster/state.js";
import { h } from "../lib/dom.js";
import { count, number } from "../lib/format.js";
import { logo } from "../lib/icons.js";
import { iconButton } from "../lib/widgets.js";
import { route, setTitle } from "../shell/route.js";
import { menuButton } from "../shell/sidebar.js";
import { composer } from "./composer.js";
import { modelFor, modelPicker, requestOptions } from "./controls.js";
import { newConversation, titleFor, visitsOf } from "./conversation.js";
import { follow, toEnd } from "./follow.js";
import { replyView } from "./reply.js";
import { change, conversations } from "./store.js";
import { exportMarkdown } from "./transfer.js";
import { answer, isRunning } from "./turn.js";

let blank = newConversation();

export function chatView() {
  const conversation = conversations.get(route().id) ?? blank;
  const model = modelFor(conversation);
  const begun = conversation !== blank;
  setTitle(conversation.title);
  function send(text) {
    conversation.messages.push({ role: "user", content: text });
    conversation.title ||= titleFor(text);
    if (!begun) blank = newConversation();
    location.hash = `#/chat/${conversation.id}`;
    ask(conversation, model);
  }
  return h("div", { class: begun ? "chat" : "chat blank", key: conversation.id },
    h("header", { class: "bar" },
      menuButton(),
      modelPicker(conversation, model),
      iconButton("sliders", "Title and instructions", null, { popovertarget: "settings" }),
      begun && iconButton("export", "Export as Markdown", () => exportMarkdown(conversation)),
      settings(conversation)),
    begun ? thread(conversation, model) : welcome(model),
    (begun || model) && composer(conversation, model, send));
}

function ask(conversation, model) {
  answer(conversation, model, requestOptions(model));
  toEnd(document.querySelector(".scroller"));
}

function thread(conversation, model) {
  const { id, messages } = conversation;
  const visits = () => visitsOf(messages);
  function retry() {
    if (isRunning(id)) return;
    messages.pop();
    ask(conversation, model);
  }
  const view = (message) => {
    if (message.role === "user") return h("div", { class: "question" }, message.content);
    const last = message === messages.at(-1);
    return replyView(message, { running: last && isRunning(id), retry: last && model && retry, visits });
  };
  const jump = () => toEnd(document.querySelector(".scroller"));
  return h("div", { class: "thread", key: "thread" },
    h("div", { class: "scroller", tabindex: 0, role: "log", "aria-label": "Conversation", created: follow },
      h("div", { class: "messages" }, messages.map(view))),
    iconButton("down", "Go to the end", jump, { class: "to-end" }));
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

function settings(conversation) {
  const field = (name) => ({
    value: conversation[name],
    oninput: ({ target }) => change(conversation, { [name]: target.value }),
  });
  return h("div", { id: "settings", class: "card", popover: "auto" },
    h("label", {}, "Title", h("input", field("title"))),
    h("label", {}, "Instructions",
      h("textarea", { rows: 5, placeholder: "Sent as the system message", ...field("instructions") })));
}
