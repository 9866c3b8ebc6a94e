import { h } from "../lib/dom.js";
import { setTitle } from "../shell/route.js";
import { menuButton } from "../shell/sidebar.js";
import { dialog } from "./dialog.js";
import { nextStep } from "./join.js";
import { keysPage } from "./keys.js";
import { empty } from "./layout.js";
import { modelsPage } from "./models.js";
import { overviewPage } from "./overview.js";
import { cluster } from "./state.js";
import { usagePage } from "./usage.js";

const PAGES = [
  { hash: "#/cluster", title: "Overview", view: overviewPage },
  { hash: "#/cluster/models", title: "Models", view: modelsPage, admin: true },
  { hash: "#/cluster/keys", title: "Keys", view: keysPage, admin: true },
  { hash: "#/cluster/usage", title: "Usage", view: usagePage },
];

const isAllowed = (page) => !page.admin || cluster.now?.admin;

export function clusterView() {
  const page = PAGES.find(({ hash }) => hash === location.hash) ?? PAGES[0];
  setTitle(page === PAGES[0] ? "Cluster" : page.title);
  const tab = ({ hash, title }) =>
    h("a", { key: hash, href: hash, "aria-current": hash === page.hash ? "page" : null }, title);
  return h("div", { class: "cluster", key: "cluster", "data-stale": Boolean(cluster.error), "data-focus": ".page" },
    h("header", { class: "bar" },
      menuButton(),
      h("h1", {}, "Cluster"),
      h("nav", { class: "tabs", "aria-label": "Pages" }, PAGES.filter(isAllowed).map(tab))),
    h("div", { class: "page", key: page.hash }, content(page)),
    dialog());
}

function content(page) {
  if (!cluster.now) return h("div", { class: "welcome" }, nextStep());
  return isAllowed(page) ? page.view() : empty("Sign in with the admin key to see this page.");
}
