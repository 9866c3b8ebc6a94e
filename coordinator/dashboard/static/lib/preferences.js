// Small settings that outlast the page. Where storage is blocked, they last as long as it does.

const PREFIX = "tutti.v1.";
const known = new Map();

export function preference(name) {
  if (!known.has(name)) {
    known.set(name, attempt(() => sessionStorage[PREFIX + name] ?? localStorage[PREFIX + name]));
  }
  return known.get(name);
}

/** Undefined forgets it. One that is not `lasting` ends with the tab. */
export function prefer(name, value, lasting = true) {
  known.set(name, value);
  attempt(() => {
    for (const storage of [sessionStorage, localStorage]) storage.removeItem(PREFIX + name);
    if (value !== undefined) (lasting ? localStorage : sessionStorage).setItem(PREFIX + name, value);
  });
}

/** Forgets all that would end with the tab. It takes effect with the next load. */
export const forgetTab = () => attempt(() => sessionStorage.clear());

function attempt(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}
