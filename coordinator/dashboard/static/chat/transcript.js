// The branch that is shown, as Markdown, with all that the page says of it.

import { download } from "../lib/files.js";
import { branchOf } from "./branches.js";
import { visitsOf } from "./conversation.js";
import { notesOf } from "./reply.js";
import { sourcesOf, withLinks } from "./sources.js";
import { outcomeOf } from "./steps.js";

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})(.*)$/gm;

const paragraphs = (...parts) => parts.flat().filter(Boolean).join("\n\n");
const list = (items) => items.map((item) => `- ${item}`).join("\n");
const quoted = (heading, text) => `**${heading}**\n\n${text.trim()}`.replace(/^/gm, "> ");
const literal = (text) => text.replace(/\s+/g, " ").replace(/[\\`*_[\]<>]/g, "\\$&");

export function exportMarkdown(conversation) {
  const { title, instructions } = conversation;
  const branch = branchOf(conversation);
  const visits = visitsOf(branch);
  const text = paragraphs(
    `# ${title || "Untitled"}`,
    instructions.trim() && ["## Instructions", closed(instructions)],
    branch.map((message) => (message.role === "user" ? question(message) : reply(message, visits))));
  download(`${title.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim() || "conversation"}.md`, `${text}\n`);
}

const question = ({ content, attachments }) =>
  paragraphs("## You", list(attachments?.map(({ name }) => `Attached: ${literal(name)}`) ?? []), closed(content));

function reply(message, visits) {
  const sources = sourcesOf(message).map(({ url }) => `<${url}>`);
  return paragraphs(
    `## ${message.model}`,
    message.rounds.flatMap(({ reasoning, content, calls }) => [
      reasoning && quoted("Reasoning", withLinks(reasoning, visits)),
      closed(withLinks(content, visits)),
      list(calls.map(step)),
    ]),
    notesOf(message).map((note) => `*${literal(note)}*`),
    message.error && `**Error:** ${literal(message.error)}`,
    sources.length > 0 && ["Sources:", list(sources)]);
}

const step = (call) =>
  literal(`${outcomeOf(call)} ${call.result?.target ?? ""}${call.cut ? " (cut to fit the context)" : ""}`.trim());

/** A text that ends inside a code block would take all that follows into it. */
function closed(text) {
  let open = null;
  for (const [, indent, fence, rest] of text.matchAll(FENCE)) {
    if (!open) open = { indent, fence };
    else if (fence.startsWith(open.fence) && !rest.trim()) open = null;
  }
  return open ? `${text}\n${open.indent}${open.fence}` : text;
}
