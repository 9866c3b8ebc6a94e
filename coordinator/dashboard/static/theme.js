// Not a module, so that it runs before the first paint.
try {
  document.documentElement.dataset.theme = localStorage["tutti.v1.theme"] ?? "system";
} catch {
  // Storage is blocked, and the system's theme applies.
}
