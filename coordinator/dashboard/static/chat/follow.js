const NEAR_END = 8;

/** Keeps a scroller at the end of its growing child, until the reader scrolls up or unfolds. */
export function follow(scroller) {
  let lastTop = 0;
  const setFollowing = (following) => scroller.toggleAttribute("data-away", !following);
  const atEnd = () => scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop < NEAR_END;
  scroller.addEventListener("scroll", () => {
    if (atEnd() || scroller.scrollTop < lastTop) setFollowing(atEnd());
    lastTop = scroller.scrollTop;
  });
  scroller.addEventListener("click", ({ target }) => {
    if (target.closest("[aria-expanded=false], [data-unfolds]")) setFollowing(false);
  });
  const sizes = new ResizeObserver(() => {
    if (!scroller.hasAttribute("data-away")) toEnd(scroller);
    else if (atEnd()) setFollowing(true);
    lastTop = scroller.scrollTop;
  });
  sizes.observe(scroller);
  sizes.observe(scroller.firstElementChild);
}

export function toEnd(scroller) {
  if (!scroller) return;
  scroller.removeAttribute("data-away");
  scroller.scrollTop = scroller.scrollHeight;
}
