// What the page knows of the cluster, kept fresh while it is in sight.

import { call, session } from "../lib/api.js";
import { redraw } from "../lib/dom.js";
import { route } from "../shell/route.js";
import { interrupt, record } from "./rates.js";

const TICK_MS = 1000;
const TICKS_IN_CHAT = 3;
const TIMEOUT_MS = 10_000;

export const cluster = {
  now: null, // the last answer of /api/cluster
  models: [],
  requests: [],
  joinCommand: "",
  departed: new Map(), // nodes that were seen and are gone, with the time
  error: "",
};

export async function watchCluster() {
  addEventListener("hashchange", refresh);
  // The charts move on while a reading hangs.
  setInterval(() => route().view === "cluster" && redraw(), TICK_MS);
  for (let tick = 0; ; tick++) {
    const wanted = route().view === "cluster" || tick % TICKS_IN_CHAT === 0;
    if (!session.locked && (!tick || (wanted && !document.hidden))) await refresh();
    await new Promise((resolve) => setTimeout(resolve, TICK_MS));
  }
}

let latest = 0;

export async function refresh() {
  const turn = ++latest;
  const get = (path) => call(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  try {
    const [now, models, { requests }] = await Promise.all([
      get("api/cluster"),
      get("v1/models"),
      route().view === "cluster" ? get("api/requests") : { requests: [] },
    ]);
    const known = cluster.joinCommand && now.coordinator.id === cluster.now?.coordinator.id;
    const joinCommand = !now.admin ? "" : known ? cluster.joinCommand : (await get("api/join")).command;
    if (turn !== latest) return;
    noteDepartures(cluster.now, now);
    record(now);
    Object.assign(cluster, { now, models: models.data, requests, joinCommand, error: "" });
  } catch (error) {
    if (turn !== latest) return;
    if (error.status !== 401) cluster.error = error.message;
    interrupt();
  }
  redraw();
}

function noteDepartures(before, now) {
  for (const { name } of before?.nodes ?? []) cluster.departed.set(name, now.time);
  for (const { name } of now.nodes) cluster.departed.delete(name);
}
