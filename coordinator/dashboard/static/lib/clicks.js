// A double-click counts once. Its second half would hit whatever the first has put under the
// pointer: the next row's Delete, or the Stop that has replaced Send.

const CONTROLS = "button, a";
const REPEATABLE = "[role=switch], [aria-expanded], [data-repeatable]";
// Not every browser counts taps in `detail`.
const DOUBLE_TAP_MS = 350;
const DOUBLE_TAP_PIXELS = 24;

let last = null; // the last click that reached a control

export function guardClicks() {
  addEventListener("click", (event) => {
    const control = event.target.closest(CONTROLS);
    if (!event.isTrusted) return;
    if (!isRepeat(event)) last = control && event;
    else if (!control?.matches(REPEATABLE)) swallow(event);
    if (control?.ariaDisabled === "true") swallow(event);
  }, true);
  // The second press would also take the focus, or select a word.
  addEventListener("mousedown", (event) => isRepeat(event) && event.preventDefault(), true);
  addEventListener("keydown", (event) => {
    const held = event.repeat && event.key === "Enter" && event.target.closest(CONTROLS);
    if (held && !held.matches(REPEATABLE)) swallow(event);
  }, true);
}

function isRepeat(event) {
  if (!last) return false;
  const near = Math.hypot(event.clientX - last.clientX, event.clientY - last.clientY) < DOUBLE_TAP_PIXELS;
  return event.detail > 1 || (event.pointerType === "touch" && near && event.timeStamp - last.timeStamp < DOUBLE_TAP_MS);
}

function swallow(event) {
  event.preventDefault();
  event.stopImmediatePropagation();
}
