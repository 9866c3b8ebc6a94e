// How to add a node, and what to do while there is nothing to talk to.

import { h } from "../lib/dom.js";
import { loadProgress } from "../lib/format.js";
import { logo } from "../lib/icons.js";
import { command } from "../lib/widgets.js";
import { route } from "../shell/route.js";
import { cluster } from "./state.js";

export function joinHelp() {
  const { joinCommand } = cluster;
  if (!joinCommand) return h("p", { class: "muted" }, "Sign in with the admin key to see the join command.");
  // The secret is copied but not shown, since dashboards end up in screenshots.
  const masked = joinCommand.replace(/(--join-token )\S+/, "$1••••••••");
  const local = masked === joinCommand;
  return h("div", { class: "join" },
    command(joinCommand, masked),
    h("p", { class: "muted" }, local
      ? ["This works on the coordinator’s own machine. To let others join, start it with ",
        h("code", {}, "--host 0.0.0.0"), "."]
      : "Run it on a machine that has Tutti and an engine. The copy includes the secret token."));
}

export function nextStep() {
  const step = (title, text, action) =>
    h("div", { class: "next-step" }, logo(), h("h1", {}, title), h("p", { class: "muted" }, text), action);
  if (!cluster.now) return step("No connection", "Start the coordinator, and this page will find it.");
  if (!cluster.now.nodes.length) {
    return step("Add your first node", "A node is a machine that runs models. It shows here as it joins.", joinHelp());
  }
  const pulling = cluster.now.nodes.flatMap((node) => node.catalog).find(({ state }) => state === "pulling");
  if (pulling) return step(`Getting ${pulling.model}`, loadProgress(pulling) || "downloading");
  return step("Get a model", "A node has joined, but it has no model to chat with yet.",
    route().view === "chat" && h("a", { class: "button primary", href: "#/cluster" }, "Choose one to pull"));
}
