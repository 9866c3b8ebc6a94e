// A conversation's messages form a tree. Those with one parent are versions of each other.

/** By the parent's id, oldest first. The first messages are under null. */
export const childrenByParent = (messages) =>
  Map.groupBy(messages.toSorted((a, b) => (a.created ?? 0) - (b.created ?? 0)), ({ parent }) => parent);

/** The messages from the first down to the one with this id. */
export function pathTo({ messages }, id) {
  const byId = new Map(messages.map((message) => [message.id, message]));
  const path = [];
  for (let message = byId.get(id); message; message = byId.get(message.parent)) path.push(message);
  return path.reverse();
}

/** The branch that is shown: down to `current`, and from there along the newest versions. */
export function branchOf(conversation) {
  const children = childrenByParent(conversation.messages);
  const branch = pathTo(conversation, conversation.current);
  for (let next; (next = children.get(branch.at(-1)?.id ?? null)); ) branch.push(next.at(-1));
  return branch;
}

/** Whether the ids are unique, and every message descends from a first one. */
export function isTree(messages) {
  if (new Set(messages.map(({ id }) => id)).size < messages.length) return false;
  const children = childrenByParent(messages);
  const reached = new Set([null]);
  for (const id of reached) for (const child of children.get(id) ?? []) reached.add(child.id);
  return reached.size > messages.length;
}
