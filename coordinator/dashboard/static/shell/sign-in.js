import { refresh } from "../cluster/state.js";
import { call, session } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { logo } from "../lib/icons.js";
import { prefer, preference } from "../lib/preferences.js";
import { problem, withCode } from "../lib/widgets.js";
import { setTitle } from "./route.js";
import { keepConversations, removalOffer } from "./sign-out.js";

const WRONG = "That key is not right. Check that you copied all of it.";
let error = "";

async function signIn(event) {
  event.preventDefault();
  const { key: field, remember } = event.target.elements;
  const key = field.value.trim();
  try {
    if (!/^[!-~]+$/.test(key)) throw new Error(WRONG);
    await call("api/cluster", { key });
  } catch (failure) {
    error = failure.status === 401 ? WRONG : failure.message;
    return field.select();
  }
  prefer("key", key, remember.checked);
  keepConversations();
  error = "";
  session.locked = false;
  await refresh();
}

export function signInView() {
  setTitle("Sign in");
  const lapsed = preference("key") && "Your key is no longer accepted.";
  return h("main", { class: "sign-in", "data-focus": "#key" },
    removalOffer(),
    h("form", { class: "card", onsubmit: signIn },
      logo(),
      h("h1", {}, "Sign in to Tutti"),
      h("p", { class: "muted" }, "An API key lets you chat, and the admin key also manages the cluster."),
      h("label", { for: "key" }, "Key"),
      h("input", {
        id: "key", type: "password", required: true, autocomplete: "current-password",
        created: (field) => field.focus(),
      }),
      (error || lapsed) && problem(error || lapsed),
      h("label", { class: "tick" },
        h("input", { type: "checkbox", name: "remember" }), "Remember on this device"),
      h("button", { class: "primary" }, "Sign in"),
      h("small", { class: "advice" }, withCode(session.refusal))));
}
