"""Normalises a conversation once, for every dialect."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from coordinator.api.errors import invalid
from coordinator.api.limits import MAX_ATTACHMENTS, MAX_CALLS, MAX_MESSAGES, ByteBudget
from coordinator.api.parsing import parse_json
from coordinator.api.wire import encode, json_text
from coordinator.errors import ApiError
from tutti_proto.generation_pb2 import (
    ROLE_ASSISTANT,
    ROLE_SYSTEM,
    ROLE_TOOL,
    ROLE_USER,
    Chat,
    Message,
    ToolCall,
)

ROLES = {
    "system": ROLE_SYSTEM,
    "developer": ROLE_SYSTEM,
    "user": ROLE_USER,
    "assistant": ROLE_ASSISTANT,
    "tool": ROLE_TOOL,
}


def past_call(call_id: str | None, name: str, arguments: Any) -> ToolCall:
    """Arguments may be an object, or text that need not be JSON: models write invalid JSON too."""
    if isinstance(arguments, dict) and arguments.keys() == {"_raw"}:
        with suppress(msgspec.ValidationError):
            arguments = msgspec.json.decode(encode(arguments["_raw"]), type=str)
    text = arguments if isinstance(arguments, str) else json_text(arguments or {})
    return ToolCall(id=call_id or "", name=name, arguments=text if text.strip() else "{}")


def parsed_arguments(call: ToolCall) -> Any:
    """None if the model wrote invalid JSON."""
    try:
        return parse_json(call.arguments.encode())
    except ApiError:
        return None


def arguments_object(call: ToolCall) -> dict[str, Any]:
    """For APIs whose arguments are an object. `past_call` undoes the `_raw` wrapping."""
    value = parsed_arguments(call)
    return value if isinstance(value, dict) else {"_raw": call.arguments}


def normalise(messages: Iterable[Message], field: str = "messages") -> Chat:
    """Merge the opening system messages, and give each result its call's id, name and place."""
    messages = list(messages)
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise invalid(field, f"expected 1 to {MAX_MESSAGES} messages, got {len(messages)}.")
    if (count := sum(len(message.calls) for message in messages)) > MAX_CALLS:
        raise invalid(field, f"expected at most {MAX_CALLS} tool calls, got {count}.")
    if (count := sum(len(message.images) for message in messages)) > MAX_ATTACHMENTS:
        raise invalid(field, f"expected at most {MAX_ATTACHMENTS} images and files, got {count}.")
    opening = next((i for i, m in enumerate(messages) if m.role != ROLE_SYSTEM), len(messages))
    if opening > 1:
        messages[:opening] = [_merged_system(messages[:opening])]

    calls = _CallIndex()
    ordered: list[Message] = []
    results: list[tuple[int, int, Message]] = []
    for index, message in enumerate(messages):
        if message.role == ROLE_TOOL:
            results.append((calls.match(message), index, message))
            continue
        # Most templates show no ids, so a result is known only by its place among its neighbours.
        ordered += [result for _, _, result in sorted(results)]
        results.clear()
        ordered.append(message)
        if message.calls:
            calls.add_turn(message.calls)
    calls.complete_results(field)
    return Chat(messages=ordered + [result for _, _, result in sorted(results)])


def _merged_system(messages: list[Message]) -> Message:
    texts: list[str] = []
    images, length = [], 0
    for message in messages:
        if message.content or message.images:
            prefix = ("\n\n" if texts else "") + (f"{message.name}: " if message.name else "")
            for image in message.images:
                image.offset += length + len(prefix)
                images.append(image)
            texts.append(prefix + message.content)
            length += len(texts[-1])
    return Message(role=ROLE_SYSTEM, content="".join(texts), images=images)


class _CallIndex:
    """The calls so far, numbered in order."""

    def __init__(self) -> None:
        self._calls: list[ToolCall] = []
        self._by_id: dict[str, int] = {}
        # The last turn's calls, first call last, under each key by which a result may ask for one.
        self._waiting: dict[tuple[str, str], list[int]] = {}
        self._results: dict[int, list[Message]] = {}

    def add_turn(self, calls: Iterable[ToolCall]) -> None:
        first = len(self._calls)
        self._calls += calls
        self._waiting = {}
        for number in reversed(range(first, len(self._calls))):
            call = self._calls[number]
            keys = [("id", call.id), ("name", call.name), ("name", "")]
            # Numbered by position, so that the prompt's prefix is the same on the next turn.
            call.id = call.id or f"call{number:05}"
            self._by_id[call.id] = number
            for key in keys:
                self._waiting.setdefault(key, []).append(number)

    def match(self, result: Message) -> int:
        """The number of the result's call. One whose call was compacted away comes after all."""
        number = self._find(result)
        if number is None:
            return len(self._calls)
        self._results.setdefault(number, []).append(result)
        return number

    def complete_results(self, field: str) -> None:
        budget = ByteBudget("the call names and ids that results repeat", "Shorten them.")
        for number, results in self._results.items():
            call = self._calls[number]
            budget.spend(len((call.id + call.name).encode()) * len(results), field)
        for number, results in self._results.items():
            for result in results:
                result.call_id, result.name = self._calls[number].id, self._calls[number].name

    def _find(self, result: Message) -> int | None:
        if result.call_id in self._by_id:
            number = self._next(("id", result.call_id))
            return self._by_id[result.call_id] if number is None else number
        if result.call_id and not result.name:
            return self._next(("id", ""))
        return self._next(("name", result.name))

    def _next(self, key: tuple[str, str]) -> int | None:
        waiting = self._waiting.get(key, [])
        while waiting and waiting[-1] in self._results:
            waiting.pop()
        return waiting[-1] if waiting else None
