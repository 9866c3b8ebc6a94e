import { conversations } from "../chat/store.js";
import { exportAll, importFile } from "../chat/transfer.js";
import { cluster } from "../cluster/state.js";
import { h, redraw } from "../lib/dom.js";
import { focusNext } from "../lib/focus.js";
import { count } from "../lib/format.js";
import { icon, logo } from "../lib/icons.js";
import { prefer, preference } from "../lib/preferences.js";
import { iconButton } from "../lib/widgets.js";
import { conversationList } from "./conversation-list.js";
import { route } from "./route.js";
import { signOut } from "./sign-out.js";

const NEXT_THEME = { system: "light", light: "dark", dark: "system" };

/** On a phone, the sidebar lies over the page. */
export const drawer = { open: false };

matchMedia("(max-width: 760px)").addEventListener("change", () => {
  drawer.open = false;
  redraw();
});

export const menuButton = () =>
  iconButton("menu", "Menu", () => [(drawer.open = true), focusNext("nav a")], { class: "quiet menu" });

export function sidebar() {
  const { view, id } = route();
  const nodes = cluster.now?.nodes.length ?? 0;
  const health = cluster.error ? "bad" : nodes ? "good" : "";
  const closeAfterChoice = ({ target }) => {
    if (target.localName === "aside" || target.closest("a")) drawer.open = false;
  };
  return h("aside", { onclick: closeAfterChoice },
    h("nav", { "aria-label": "Main", "data-focus": ".conversations a,nav a" },
      h("div", { class: "brand" }, logo(), "Tutti"),
      h("a", { class: "row", href: "#/", "aria-current": view === "chat" && !id ? "page" : null },
        icon("plus"), "New chat"),
      h("a", { class: "row", href: "#/cluster", "aria-current": view === "cluster" ? "page" : null },
        icon("cluster"), "Cluster",
        h("span", { class: `status ${health}` }, cluster.error ? "offline" : count(nodes, "node"))),
      conversationList(id),
      footer()));
}

function footer() {
  const theme = preference("theme") in NEXT_THEME ? preference("theme") : "system";
  const nextTheme = () => {
    prefer("theme", NEXT_THEME[theme]);
    document.documentElement.dataset.theme = NEXT_THEME[theme];
  };
  const chosen = async ({ target }) => {
    for (const file of target.files) await importFile(file);
    target.value = "";
  };
  return h("footer", {},
    iconButton(theme, `Theme: ${theme}`, nextTheme, { "data-repeatable": true }),
    iconButton("export", "Export all conversations", exportAll, { disabled: !conversations.size }),
    iconButton("import", "Import conversations", () => document.getElementById("import").click()),
    h("input", { id: "import", type: "file", accept: ".json", hidden: true, onchange: chosen }),
    preference("key") && h("button", { class: "quiet", onclick: signOut }, icon("key"), "Sign out"));
}
