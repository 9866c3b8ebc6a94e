// Calls to the coordinator. Paths are relative, so a proxy may serve it under a prefix.

import { redraw } from "./dom.js";
import { preference } from "./preferences.js";

/** `refusal` is what the coordinator last said with a 401: why, and where to get a key. */
export const session = { locked: false, refusal: "" };

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export async function request(path, { body, signal, key = preference("key") } = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, { headers, signal, ...post }).catch(() => {
    throw new ApiError("The coordinator cannot be reached.");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  const message = problem?.error?.message ?? `The server answered HTTP ${response.status}.`;
  if (response.status === 401) {
    session.refusal = message;
    session.locked ||= key === preference("key");
    redraw();
  }
  throw new ApiError(message, response.status);
}

export const call = async (path, options) => (await request(path, options)).json();

/** The chunks of a streamed reply. It throws unless the reply is whole. */
export async function* stream(path, options) {
  const response = await request(path, options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection to the coordinator was lost.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
}
