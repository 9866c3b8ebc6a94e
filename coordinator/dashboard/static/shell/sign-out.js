// Signing out, in every tab, and the offer that follows it.

import { forgetDrafts, hasDrafts } from "../chat/drafts.js";
import { conversations, flushConversations, forgetConversations } from "../chat/store.js";
import { stopAll } from "../chat/turn.js";
import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { forgetTab, prefer, preference } from "../lib/preferences.js";

const otherTabs = new BroadcastChannel("tutti.sign-out");

otherTabs.onmessage = signOutHere;

export function signOut() {
  otherTabs.postMessage(null);
  return signOutHere();
}

async function signOutHere() {
  prefer("key", undefined);
  forgetTab();
  prefer("signed-out", "yes", false);
  await stopAll();
  await flushConversations();
  location.reload();
}

export const keepConversations = () => prefer("signed-out", undefined);

async function removeConversations() {
  await Promise.all([forgetConversations(), forgetDrafts()]);
  await signOut();
}

export function removalOffer() {
  if (!preference("signed-out") || !(conversations.size || hasDrafts())) return null;
  const held = conversations.size ? count(conversations.size, "conversation") : "an unsent message";
  return h("section", { class: "card offer", "aria-label": "Signed out" },
    h("p", {}, h("b", {}, "You are signed out, in every tab. "),
      `This device still holds ${held}, which the next person to sign in here would see.`),
    h("button", { class: "danger", onclick: removeConversations }, "Remove conversations from this device"),
    h("button", { onclick: keepConversations }, "Keep them"));
}
