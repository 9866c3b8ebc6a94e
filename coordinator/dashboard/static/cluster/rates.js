// Rates, from the differences between readings of the coordinator's counters.

import { sum } from "../lib/math.js";

export const HISTORY_SECONDS = 120;
// Between closer readings, a rate would be mostly noise.
const MIN_SECONDS = 0.5;
// Between readings further apart, a mean would hide that the coordinator had stopped.
const MAX_SECONDS = 5;

// Their times are by this browser's clock, which runs on without the coordinator.
let samples = [];
let baseline = null;
let run = 0; // counts the interruptions

export const ageOf = (sample) => Date.now() / 1000 - sample.time;

/** Nothing is known of the time between two samples whose `run` differs. */
export const recentSamples = () => samples.filter((sample) => ageOf(sample) < HISTORY_SECONDS);

/** The last sample, unless it says nothing of the present. */
export function currentSample() {
  const last = samples.at(-1);
  return last?.run === run && ageOf(last) < MAX_SECONDS ? last : null;
}

export const speedOf = (node) => currentSample()?.speeds.get(node) ?? 0;

export function interrupt() {
  baseline = null;
  run++;
}

export function record(reading) {
  // Counters are one coordinator's, and start again with it.
  const seconds = baseline?.coordinator.id === reading.coordinator.id ? reading.time - baseline.time : Infinity;
  if (seconds < 0 || seconds > MAX_SECONDS) interrupt();
  else if (seconds < MIN_SECONDS) return;
  else samples = [...recentSamples(), sample(baseline, reading, seconds)];
  baseline = reading;
}

function sample(before, now, seconds) {
  const gain = (name) => now.totals[name] - before.totals[name];
  const tokens = ({ workers }) => sum(workers.map((worker) => worker.generated_tokens));
  const earlier = new Map(before.nodes.map((node) => [node.name, tokens(node)]));
  const speed = (node) => Math.max(tokens(node) - (earlier.get(node.name) ?? Infinity), 0) / seconds;
  return {
    run,
    time: Date.now() / 1000,
    speed: gain("generated_tokens") / seconds,
    firstToken: gain("first_tokens") ? gain("first_token_seconds") / gain("first_tokens") : null,
    speeds: new Map(now.nodes.map((node) => [node.name, speed(node)])),
  };
}
