export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const read = (blob, method) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader[method](blob);
  });

/** Unlike `blob.text()`, this heeds a byte order mark. */
export const readText = (blob) => read(blob, "readAsText");

export const toDataUrl = (blob) => read(blob, "readAsDataURL");

export function fromDataUrl(url) {
  const [head, type] = url.match(/^data:([^,]*);base64,/);
  const letters = atob(url.slice(head.length));
  return new Blob([new Uint8Array(letters.length).map((_, index) => letters.charCodeAt(index))], { type });
}
