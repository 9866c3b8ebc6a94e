export const number = (value) => Math.round(value).toLocaleString("en");

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const rate = (value) => (value > 0 && value < 100 ? value.toFixed(1) : number(value));

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
}

export function bytes(value) {
  if (value > 0 && value < 1e6) return `${Math.ceil(value / 1e3)} kB`;
  return value < 1e9 ? `${number(value / 1e6)} MB` : `${(value / 1e9).toFixed(1)} GB`;
}

/** The host of a web URL, or null for any other text. */
export function hostOf(url) {
  const web = /^https?:\/\//i.test(url) && URL.canParse(url);
  return web ? new URL(url).hostname.replace(/^www\./, "") : null;
}

/** Such as "converting 40%", or empty if the offer's node says nothing. */
export const loadProgress = ({ load_stage: stage, load_fraction: fraction }) =>
  `${stage} ${fraction === null ? "" : `${Math.floor(100 * fraction)}%`}`.trim();
