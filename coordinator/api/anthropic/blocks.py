"""Turns Anthropic's content blocks into plain messages."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal

from msgspec import Struct

from coordinator.api.content import (
    Attachment,
    Part,
    content_fields,
    join_parts,
    only_text,
    unreadable_part,
)
from coordinator.api.conversation import ROLES, past_call
from coordinator.api.errors import invalid, required
from coordinator.api.wire import RawObject, RawValue
from tutti_proto.generation_pb2 import ROLE_ASSISTANT, ROLE_SYSTEM, ROLE_TOOL, Message

# Claude Code starts each system prompt with a line that always differs, which defeats the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class BlockSource(Struct):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "str | list[Block] | None" = None


class Block(Struct):
    """The fields of every kind of block, since an unknown kind must be refused by its name."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: RawValue = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: "str | list[Block] | RawObject | None" = None
    is_error: bool | None = None
    title: str | None = None
    context: str | None = None
    source: str | BlockSource | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


_BlockAt = tuple[str, Block]  # a block, after its path in the body


def plain_messages(
    system: str | list[Block] | None, turns: Sequence[InputMessage]
) -> Iterator[Message]:
    parts = _parts_of(system, "system")
    parts[:1] = [_BILLING_LINE.sub("", p) if isinstance(p, str) else p for p in parts[:1]]
    if any(parts):
        yield Message(role=ROLE_SYSTEM, **content_fields(parts))
    for role, group in groupby(enumerate(turns), key=lambda pair: pair[1].role):
        run = [_with_paths(turn.content, f"messages[{i}].content") for i, turn in group]
        blocks = [block for turn in run for block in turn]
        if role == "assistant":
            yield _assistant(blocks)
            continue
        results = [_result(field, b) for field, b in blocks if b.type == "tool_result"]
        yield from results
        parts = []
        for turn in run:
            for part in (p for f, b in turn if b.type != "tool_result" for p in _parts(f, b)):
                if isinstance(part, Attachment):
                    part.earlier = turn is not run[-1]
                parts.append(part)
        if any(parts) or not results:
            yield Message(role=ROLES[role], **content_fields(parts))


def _with_paths(content: str | list[Block] | RawObject | None, field: str) -> list[_BlockAt]:
    if isinstance(content, dict):
        raise invalid(field, "expected a string or an array of blocks, got an object.")
    if isinstance(content, list):
        return [(f"{field}[{index}]", block) for index, block in enumerate(content)]
    return [(field, Block("text", text=content or ""))]


def _assistant(blocks: list[_BlockAt]) -> Message:
    texts, thoughts, calls = [], [], []
    for field, block in blocks:
        if block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type == "tool_use":
            calls.append(past_call(block.id, required(block.name, f"{field}.name"), block.input))
        elif block.type != "redacted_thinking":  # which only Anthropic can read
            texts.append(only_text(_parts(field, block)))
    return Message(
        role=ROLE_ASSISTANT, content=join_parts(texts), reasoning=join_parts(thoughts), calls=calls
    )


def _result(field: str, block: Block) -> Message:
    parts = _parts_of(block.content, f"{field}.content")
    if block.is_error and "error" not in only_text(parts)[:40].lower():
        first = next((i for i, part in enumerate(parts) if isinstance(part, str) and part), None)
        if first is None:
            parts.insert(0, "Error: ")
        else:
            parts[first] = f"Error: {parts[first]}"
    call_id = required(block.tool_use_id, f"{field}.tool_use_id")
    return Message(role=ROLE_TOOL, call_id=call_id, **content_fields(parts))


def _parts_of(content: str | list[Block] | RawObject | None, field: str) -> list[Part]:
    return [part for pair in _with_paths(content, field) for part in _parts(*pair)]


def _parts(field: str, block: Block) -> list[Part]:
    match block.type, block.source:
        case "text", _:
            return [required(block.text, f"{field}.text")]
        case "document", BlockSource(type="text" | "content") as source:
            inner = _parts_of(source.data or source.content, f"{field}.source.content")
            return [block.title, block.context, *inner]
        case "image" | "document", BlockSource() as source:
            is_image, media_type = block.type == "image", source.media_type or ""
            attachment = Attachment(field, source.data or source.url, is_image, media_type)
            return [block.title, block.context, attachment]
        case "image" | "document", _:
            raise invalid(f"{field}.source", "expected an object.")
        case "search_result", str(address):
            return [block.title, address, *_parts_of(block.content, f"{field}.content")]
        case "tool_reference", _:
            return [required(block.tool_name, f"{field}.tool_name")]
        case "tool_use" | "tool_result" | "thinking", _:
            raise invalid(field, f"a {block.type} block does not belong in this role or place.")
    raise unreadable_part(field, block.type)
