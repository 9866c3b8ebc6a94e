// What the page knows of the cluster, kept fresh while it is in sight.

import { call, session } from "../lib/api.js";
import { redraw } from "../lib/dom.js";
import { route } from "../shell/route.js";

export const HISTORY_SECONDS = 120;
const TICK_MS = 1000;
const TICKS_IN_CHAT = 3;
const TIMEOUT_MS = 10_000;

export const cluster = {
  now: null, // the last answer of /api/cluster
  models: [],
  requests: [],
  joinCommand: "",
  samples: [],
  speeds: new Map(), // tokens a second, by node
  departed: new Map(), // nodes that were seen and are gone, with the time
  error: "",
};

export async function watchCluster() {
  addEventListener("hashchange", refresh);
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
    if (cluster.now) compare(cluster.now, now);
    Object.assign(cluster, { now, models: models.data, requests, joinCommand, error: "" });
  } catch (error) {
    if (turn === latest && error.status !== 401) cluster.error = error.message;
  }
  redraw();
}

let baseline = null;

function compare(before, now) {
  for (const { name } of before.nodes) cluster.departed.set(name, now.time);
  for (const { name } of now.nodes) cluster.departed.delete(name);
  // Counters are one coordinator's, and start again with it.
  if (before.coordinator.id !== now.coordinator.id) return void (baseline = now);
  baseline ??= before;
  // Between readings that come close together, a rate would be mostly noise.
  if (now.time - baseline.time < 0.5) return;
  sample(baseline, now);
  baseline = now;
}

function sample(before, now) {
  const seconds = now.time - before.time;
  const gain = (name) => now.totals[name] - before.totals[name];
  cluster.samples = cluster.samples.filter(({ time }) => time > now.time - HISTORY_SECONDS);
  cluster.samples.push({
    time: now.time,
    speed: gain("generated_tokens") / seconds,
    firstToken: gain("first_tokens") ? gain("first_token_seconds") / gain("first_tokens") : null,
  });
  const tokens = ({ workers }) => workers.reduce((sum, worker) => sum + worker.generated_tokens, 0);
  const earlier = new Map(before.nodes.map((node) => [node.name, tokens(node)]));
  cluster.speeds = new Map(now.nodes.map((node) =>
    [node.name, Math.max(tokens(node) - (earlier.get(node.name) ?? Infinity), 0) / seconds]));
}
