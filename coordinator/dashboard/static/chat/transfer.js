// Export and import.

import { count } from "../lib/format.js";
import { toast } from "../lib/toasts.js";
import { isConversation, newId, VERSION, visitsOf } from "./conversation.js";
import { portableAnswer, sourcesOf } from "./sources.js";
import { conversations, save } from "./store.js";

const FORMAT = "tutti-conversations";

export function exportAll() {
  const file = { format: FORMAT, version: VERSION, conversations: [...conversations.values()] };
  download(`${FORMAT}.json`, JSON.stringify(file, null, 2));
}

export function exportMarkdown({ title, messages }) {
  const sections = messages.map((message) => {
    if (message.role === "user") return `## You\n\n${message.content}`;
    const sources = sourcesOf(message).map(({ url }) => `- <${url}>`).join("\n");
    const answer = portableAnswer(message, visitsOf(messages));
    return [`## ${message.model}`, answer, sources].filter(Boolean).join("\n\n");
  });
  const name = title.replace(/[^\p{L}\p{N}]+/gu, " ").trim() || "conversation";
  download(`${name}.md`, `# ${title}\n\n${sections.join("\n\n")}\n`);
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Unlike `file.text()`, this heeds a byte order mark. */
const readText = (file) =>
  new Promise((resolve) => {
    Object.assign(new FileReader(), { onloadend: ({ target }) => resolve(target.result) }).readAsText(file);
  });

/** Nothing is overwritten: a conversation that differs from ours of the same id becomes a copy. */
export async function importFile(file) {
  const data = await readText(file).then(JSON.parse).catch(() => null);
  if (data?.format === FORMAT && data.version > VERSION) {
    return toast(`${file.name} is from a newer Tutti. Upgrade Tutti to import it.`);
  }
  if (data?.format !== FORMAT || !Array.isArray(data.conversations)) {
    return toast(`${file.name} is not an export of Tutti’s conversations.`);
  }
  const sound = data.conversations.filter(isConversation);
  const fresh = sound.filter((each) => JSON.stringify(each) !== JSON.stringify(conversations.get(each.id)));
  await Promise.all(fresh.map((each) => save(conversations.has(each.id) ? { ...each, id: newId() } : each)));
  const damaged = data.conversations.length - sound.length;
  const skipped = damaged ? ` Skipped ${damaged} that could not be read.` : "";
  toast(`Imported ${count(fresh.length, "new conversation")}.${skipped}`);
}
