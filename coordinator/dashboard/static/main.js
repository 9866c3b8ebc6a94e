import { loadDrafts } from "./chat/drafts.js";
import { loadConversations } from "./chat/store.js";
import { stop } from "./chat/turn.js";
import { chatView } from "./chat/view.js";
import { cluster, watchCluster } from "./cluster/state.js";
import { clusterView } from "./cluster/view.js";
import { session } from "./lib/api.js";
import { guardClicks } from "./lib/clicks.js";
import { h, mount, redraw } from "./lib/dom.js";
import { toasts, undoLatest } from "./lib/toasts.js";
import { watchDragging } from "./shell/dragging.js";
import { route } from "./shell/route.js";
import { drawer, sidebar } from "./shell/sidebar.js";
import { signInView } from "./shell/sign-in.js";
import { removalOffer } from "./shell/sign-out.js";

function app() {
  if (session.locked) return signInView();
  if (!cluster.now && !cluster.error) return null;
  return h("div", { class: "shell", "data-drawer": drawer.open, "data-focus": "button.menu,#message,main,nav a" },
    sidebar(),
    h("main", { inert: drawer.open, "data-focus": "" },
      cluster.error && h("p", { class: "banner", role: "alert" }, `${cluster.error} Trying again…`),
      removalOffer(),
      route().view === "cluster" ? clusterView() : chatView()),
    toasts());
}

addEventListener("hashchange", () => {
  drawer.open = false;
  redraw();
});

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !document.querySelector(":popover-open")) {
    if (drawer.open) drawer.open = false;
    else stop(route().id);
    redraw();
  } else if (event.code === "KeyO" && event.shiftKey && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    location.hash = "#/";
  } else if (event.code === "KeyZ" && !event.shiftKey && (event.ctrlKey || event.metaKey)) {
    // A field that holds text has an undo of its own.
    if (!event.target.value && undoLatest()) event.preventDefault();
  }
});

guardClicks();
watchDragging();
await Promise.all([loadConversations(), loadDrafts()]);
mount(document.getElementById("app"), app);
watchCluster();
