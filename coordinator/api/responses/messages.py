"""Turns items into the plain messages that a worker reads."""

from collections.abc import Iterable, Iterator, Mapping

from coordinator.api.conversation import ROLES, join_parts, past_call
from coordinator.api.responses import items
from coordinator.api.responses.archive.record import Lookup
from coordinator.api.responses.tools import TOOL_SEARCH, flat_name, names_in
from coordinator.api.wire import json_text
from tutti_proto.generation_pb2 import ROLE_ASSISTANT, ROLE_SYSTEM, ROLE_TOOL, ROLE_USER, Message

_NOT_KEPT = "The result is no longer available. Call again if you need it."


def plain_messages(
    instructions: str | None, conversation: Iterable[items.Item], lookups: Mapping[str, Lookup]
) -> list[Message]:
    """The model's items in a row are one message, as they were one reply."""
    messages = [Message(role=ROLE_SYSTEM, content=instructions)] if instructions else []
    for message in (each for item in conversation for each in _messages(item, lookups)):
        if message.role == ROLE_ASSISTANT and not (
            message.content or message.reasoning or message.calls
        ):
            continue  # such as reasoning that only OpenAI can decrypt
        if messages and messages[-1].role == message.role == ROLE_ASSISTANT:
            last = messages[-1]
            last.reasoning = _paragraphs(last.reasoning, message.reasoning)
            last.content = _paragraphs(last.content, message.content)
            last.calls.extend(message.calls)
        else:
            messages.append(message)
    return messages


def without_oldest_turns(messages: list[Message]) -> list[Message] | None:
    """Drop a quarter of the user's turns with their replies. Instructions and the last one stay."""
    turns = [index for index, message in enumerate(messages) if message.role == ROLE_USER]
    if len(turns) < 2:
        return None
    cut = turns[max(len(turns) // 4, 1)]
    return [message for message in messages[:cut] if message.role == ROLE_SYSTEM] + messages[cut:]


def _paragraphs(first: str, second: str) -> str:
    return f"{first}\n\n{second}" if first and second else first or second


def _messages(item: items.Item, lookups: Mapping[str, Lookup]) -> Iterator[Message]:
    match item:
        case items.MessageItem():
            yield Message(role=ROLES[item.role], content=join_parts(p.text for p in item.content))
        case items.ReasoningItem():
            texts = [part.text for part in item.content] or [part.text for part in item.summary]
            yield Message(role=ROLE_ASSISTANT, reasoning=join_parts(texts))
        case items.FunctionCall():
            yield _call(item.call_id, flat_name(item.namespace or "", item.name), item.arguments)
        case items.CustomCall():
            name = flat_name(item.namespace or "", item.name)
            yield _call(item.call_id, name, {"input": item.input})
        case items.ToolSearchCall():
            yield _call(item.call_id, TOOL_SEARCH, item.arguments)
        case items.FunctionOutput():
            yield _result(item.call_id, item.output, item.name or "")
        case items.ToolSearchOutput():
            yield _result(item.call_id, json_text({"tools_now_offered": names_in(item.tools)}))
        case items.WebSearchCall():
            lookup = lookups.get(item.id) or _forgotten(item.action)
            yield _call(item.id, lookup.name, lookup.arguments)
            yield _result(item.id, lookup.result)


def _call(call_id: str, name: str, arguments: object) -> Message:
    return Message(role=ROLE_ASSISTANT, calls=[past_call(call_id, name, arguments)])


def _result(call_id: str, text: str, name: str = "") -> Message:
    return Message(role=ROLE_TOOL, call_id=call_id, content=text, name=name)


def _forgotten(action: items.WebAction) -> Lookup:
    if action.url:
        return Lookup("extract_page", json_text({"url": action.url}), _NOT_KEPT)
    return Lookup("web_search", json_text({"query": action.query or ""}), _NOT_KEPT)
