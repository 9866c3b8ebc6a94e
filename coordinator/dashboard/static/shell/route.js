/** `#/cluster`, `#/chat/ID`, or else a new chat. */
export function route() {
  const [, view, id] = location.hash.split("/");
  return view === "cluster" ? { view } : { view: "chat", id };
}

export function setTitle(title) {
  const whole = title ? `${title} · Tutti` : "Tutti";
  if (document.title !== whole) document.title = whole;
}
