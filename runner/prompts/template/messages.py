"""Turns, as the message objects that a template reads."""

import hashlib
from collections.abc import Iterable, Iterator

from parsers import ReasoningFormat
from runner.prompts.conversation import Call, Json, Turn
from runner.prompts.template.abilities import IN_PARTS, INLINE, Abilities
from runner.prompts.template.tools import to_json


def to_messages(turns: Iterable[Turn], can: Abilities, style: ReasoningFormat | None) -> list[Json]:
    return [m for turn in turns for m in (_message(turn, can, style), *_results(turn, can))]


def _message(turn: Turn, can: Abilities, style: ReasoningFormat | None) -> Json:
    message: Json = {"role": turn.role, "content": _content(turn.content, can)}
    if turn.name:
        message["name"] = turn.name
    if turn.role == "tool":
        message["tool_call_id"] = _id(turn.call_id, can)
    if turn.role == "assistant" and not can.bare_answers:
        message["reasoning_content"] = ""
    if turn.calls:
        message["tool_calls"] = [_call(call, can) for call in turn.calls]
        if not turn.content and can.empty_content is None:
            message["content"] = None
    return message | (_reasoning(turn, can, style) if turn.reasoning else {})


def _reasoning(turn: Turn, can: Abilities, style: ReasoningFormat | None) -> Json:
    if can.reasoning_field == IN_PARTS:
        thought = {"type": "thinking", "thinking": turn.reasoning}
        return {"content": [thought, {"type": "text", "text": turn.content}]}
    if can.reasoning_field == INLINE and style:
        text = f"{style.open}{style.label}\n{turn.reasoning}\n{style.close}\n\n{turn.content}"
        return {"content": _content(text, can)}
    return {can.reasoning_field: turn.reasoning}


def _results(turn: Turn, can: Abilities) -> Iterator[Json]:
    for call in turn.calls:
        if call.result is not None and can.results:
            names = {"tool_call_id": _id(call.id, can), "name": call.name}
            yield {"role": "tool", "content": _content(call.result, can), **names}


def _content(text: str, can: Abilities) -> str | list[Json]:
    return text if can.string_content else [{"type": "text", "text": text}]


def _call(call: Call, can: Abilities) -> Json:
    arguments = call.arguments if can.object_arguments else to_json(call.arguments)
    function = {"name": call.name, "arguments": arguments}
    return {"id": _id(call.id, can), "type": "function", "function": function}


def _id(call_id: str, can: Abilities) -> str:
    if can.any_ids or (len(call_id) == 9 and call_id.isascii() and call_id.isalnum()):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]
