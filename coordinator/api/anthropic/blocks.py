"""InputMessages Anthropic's content blocks into plain messages."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal

from msgspec import Struct

from coordinator.api.conversation import ROLES, join_parts, not_text, past_call
from coordinator.api.errors import invalid, required
from coordinator.api.wire import RawObject, RawValue
from tutti_proto.generation_pb2 import ROLE_ASSISTANT, ROLE_SYSTEM, ROLE_TOOL, Message

# Claude Code starts each system prompt with a line that always differs, which defeats the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class DocumentSource(Struct):
    type: str
    data: str | None = None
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
    source: str | DocumentSource | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


_BlockAt = tuple[str, Block]  # a block, after its path in the body


def plain_messages(
    system: str | list[Block] | None, turns: Sequence[InputMessage]
) -> Iterator[Message]:
    if text := _BILLING_LINE.sub("", _text_of(system, "system")):
        yield Message(role=ROLE_SYSTEM, content=text)
    for role, run in groupby(enumerate(turns), key=lambda pair: pair[1].role):
        blocks = [b for i, turn in run for b in _with_paths(turn.content, f"messages[{i}].content")]
        if role == "assistant":
            yield _assistant(blocks)
            continue
        results = [_result(field, b) for field, b in blocks if b.type == "tool_result"]
        text = join_parts(_text(field, b) for field, b in blocks if b.type != "tool_result")
        yield from results
        if text or not results:
            yield Message(role=ROLES[role], content=text)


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
            texts.append(_text(field, block))
    return Message(
        role=ROLE_ASSISTANT, content=join_parts(texts), reasoning=join_parts(thoughts), calls=calls
    )


def _result(field: str, block: Block) -> Message:
    text = _text_of(block.content, f"{field}.content")
    if block.is_error and "error" not in text[:40].lower():
        text = f"Error: {text}"
    call_id = required(block.tool_use_id, f"{field}.tool_use_id")
    return Message(role=ROLE_TOOL, content=text, call_id=call_id)


def _text_of(content: str | list[Block] | RawObject | None, field: str) -> str:
    return join_parts(_text(*pair) for pair in _with_paths(content, field))


def _text(field: str, block: Block) -> str:
    match block.type, block.source:
        case "text", _:
            return required(block.text, f"{field}.text")
        case "document", DocumentSource(type="text" | "content") as source:
            text = source.data or _text_of(source.content, f"{field}.source.content")
            return join_parts([block.title, block.context, text])
        case "search_result", str(address):
            return join_parts([block.title, address, _text_of(block.content, f"{field}.content")])
        case "tool_reference", _:
            return required(block.tool_name, f"{field}.tool_name")
        case "tool_use" | "tool_result" | "thinking", _:
            raise invalid(field, f"a {block.type} block does not belong in this role or place.")
    raise not_text(field, block.type)
