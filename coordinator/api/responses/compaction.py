"""Compaction items, and what stays of a conversation beside one.

An item holds its summary, so any coordinator can read it and none need store it.
"""

import base64

from coordinator.api.errors import invalid
from coordinator.api.responses.items import (
    AdditionalTools,
    CompactionItem,
    Item,
    MessageItem,
    ToolSearchOutput,
)
from coordinator.api.wire import encode
from tutti_proto.generation_pb2 import ROLE_USER, Message

_PREFIX = "tutti.1."  # with the format's version
_INTRODUCTION = "The conversation so far was replaced by this summary of it. Go on from there."


def compaction_item(item_id: str, summary: str) -> CompactionItem:
    content = _PREFIX + base64.b64encode(summary.encode()).decode()
    return CompactionItem(id=item_id, encrypted_content=content)


def summary_in(content: str, field: str) -> str:
    problem = "another service or a newer Tutti made this compaction"
    if content.startswith(_PREFIX):
        try:
            return base64.b64decode(content.removeprefix(_PREFIX), validate=True).decode()
        except ValueError:
            problem = "this compaction is damaged"
    raise invalid(field, f"{problem}. Remove it, or send the conversation that it replaced.")


def summary_message(item: CompactionItem) -> Message:
    summary = summary_in(item.encrypted_content, "input")
    return Message(role=ROLE_USER, content=f"{_INTRODUCTION}\n\n{summary}")


def retained(conversation: list[Item], context: int) -> list[Item]:
    """Instructions, tools, and the latest user messages that fit in a share of the context."""
    room = context // 2  # in bytes, of which no text has fewer than it has tokens
    kept: list[Item] = []
    for item in reversed(conversation):
        if isinstance(item, AdditionalTools | ToolSearchOutput):
            kept.append(AdditionalTools(id=item.id, tools=item.tools))
        elif isinstance(item, MessageItem) and item.role != "assistant":
            size = len(encode(item.content)) if item.role == "user" else 0
            if size <= room:
                room -= size
                kept.append(item)
    return kept[::-1]


def uncompacted(conversation: list[Item]) -> list[Item]:
    """A compaction item stands for the replies, calls and results that come before it."""
    places = (i for i, item in enumerate(conversation) if isinstance(item, CompactionItem))
    last = max(places, default=0)
    earlier = [
        item
        for item in conversation[:last]
        if isinstance(item, CompactionItem | MessageItem)
        and getattr(item, "role", "") != "assistant"
    ]
    return [*earlier, *conversation[last:]]
