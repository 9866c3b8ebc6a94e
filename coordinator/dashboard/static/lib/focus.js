// Keeps the keyboard's place when a redraw removes, hides or disables the focused element.

let requested = [];

/** There, focusing a field covers half of the page with a keyboard. */
export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** After the next redraw, focuses the first of these selectors that finds something usable. */
export function focusNext(...selectors) {
  requested = selectors;
}

export function keepingFocus(change) {
  const trail = [];
  for (let element = document.activeElement; element && element !== document.body; element = element.parentElement) {
    trail.push({ element, neighbours: [element.nextElementSibling, element.previousElementSibling] });
  }
  change();
  const lost = trail.length > 0 && !isUsable(trail[0].element);
  const target = find(requested) ?? (lost && substitute(trail));
  requested = [];
  if (target) focus(target);
}

const isUsable = (element) =>
  element?.checkVisibility() && !element.disabled && !element.closest("[inert]");

const find = (selectors) => selectors.map((selector) => document.querySelector(selector)).find(isUsable);

/** The next row, or else what the nearest `data-focus` above names, or else the nearest ancestor that is left. */
function substitute(trail) {
  const index = trail.findIndex(({ element }) => isUsable(element));
  if (index < 0) return null;
  const [gone, ancestor] = [trail[index - 1], trail[index].element];
  const row = gone.element.matches("li, tr") && gone.neighbours.find(isUsable);
  // Never the row's button, or a second Enter would act on that row too.
  if (row) return row.querySelector("a") ?? row;
  const named = ancestor.closest("[data-focus]")?.dataset.focus;
  return (named && find(named.split(","))) || ancestor;
}

function focus(element) {
  const container = element.tabIndex < 0;
  if (container) {
    element.tabIndex = -1;
    element.addEventListener("blur", () => element.removeAttribute("tabindex"), { once: true });
  }
  element.focus({ preventScroll: container });
}
