/** Marks the page while files are dragged over it. One that nothing takes must not replace the page. */
export function watchDragging() {
  const mark = (dragging) => document.body.toggleAttribute("data-dragging", dragging);
  for (const type of ["dragover", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      mark(type === "dragover");
    });
  }
  addEventListener("dragleave", () => mark(false));
}
