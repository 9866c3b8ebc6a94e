"""A validated Responses request with its history, and the messages that a worker gets from it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from coordinator.api.context import RequestContext
from coordinator.api.conversation import ROLES, join_parts, past_call
from coordinator.api.responses import items
from coordinator.api.responses.history import History, read_history
from coordinator.api.responses.items import Ids, ToolChoice
from coordinator.api.responses.request import ResponseRequest, request_for
from coordinator.api.responses.storage import response_store
from coordinator.api.responses.storage.record import WebResult
from coordinator.api.responses.tools import TOOL_SEARCH, ToolSet, flat_name, names_in
from coordinator.api.tools import ToolMode
from coordinator.api.wire import json_text
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import (
    ROLE_ASSISTANT,
    ROLE_SYSTEM,
    ROLE_TOOL,
    ROLE_USER,
    Message,
    Request,
)

_NOT_KEPT = "The result is no longer available. Call again if you need it."


@dataclass
class PreparedRequest:
    body: ResponseRequest
    model: ModelInfo
    ids: Ids
    history: History
    tools: ToolSet
    truncations: int = 0  # how often the oldest turns have been dropped

    @classmethod
    async def of(cls, ctx: RequestContext, body: ResponseRequest) -> "PreparedRequest":
        services, ids, given = ctx.services, Ids(), body.input_items()
        model = ctx.model(body.model)
        history = await read_history(
            response_store(services), ctx.caller, body.previous_response_id, given, ids
        )
        tools = ToolSet(body.tools or (), history.items, services.settings.hosted_search)
        return cls(body, model, ids, history, tools)

    def request(
        self, output: Sequence[items.Item] = (), used: int = 0, web: bool = True
    ) -> Request:
        """`output` is what earlier rounds gave, for `used` tokens."""
        body = self.body
        left = body.max_output_tokens and body.max_output_tokens - used
        request = request_for(body, self.model, self._messages(output), left)
        choice = body.tool_choice or "auto"
        self.tools.offer(
            request, _relaxed(choice) if output else choice, body.parallel_tool_calls, web
        )
        return request

    def shorten(self, output: Sequence[items.Item]) -> bool:
        """Leave out more of the history from now on, if the request allows it and there is any."""
        if self.body.truncation != "auto" or not _without_oldest_turns(self._messages(output)):
            return False
        self.truncations += 1
        return True

    def _messages(self, output: Sequence[items.Item]) -> list[Message]:
        conversation = [*self.history.items, *output]
        messages = _plain_messages(self.body.instructions, conversation, self.history.lookups)
        for _ in range(self.truncations):
            messages = _without_oldest_turns(messages) or messages
        return messages


def _relaxed(choice: ToolMode | ToolChoice) -> ToolMode | ToolChoice:
    """A search satisfies a forced tool choice, so later rounds may answer."""
    if isinstance(choice, ToolChoice) and choice.type == "allowed_tools":
        return ToolChoice(choice.type, mode="auto", tools=choice.tools)
    return "auto"


def _plain_messages(
    instructions: str | None, conversation: Iterable[items.Item], lookups: Mapping[str, WebResult]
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


def _without_oldest_turns(messages: list[Message]) -> list[Message] | None:
    """Drop a quarter of the user's turns with their replies. Instructions and the last one stay."""
    turns = [index for index, message in enumerate(messages) if message.role == ROLE_USER]
    if len(turns) < 2:
        return None
    cut = turns[max(len(turns) // 4, 1)]
    return [message for message in messages[:cut] if message.role == ROLE_SYSTEM] + messages[cut:]


def _paragraphs(first: str, second: str) -> str:
    return f"{first}\n\n{second}" if first and second else first or second


def _messages(item: items.Item, lookups: Mapping[str, WebResult]) -> Iterator[Message]:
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
            lookup = lookups.get(item.id) or _unstored_result(item.action)
            yield _call(item.id, lookup.name, lookup.arguments)
            yield _result(item.id, lookup.result)


def _call(call_id: str, name: str, arguments: object) -> Message:
    return Message(role=ROLE_ASSISTANT, calls=[past_call(call_id, name, arguments)])


def _result(call_id: str, text: str, name: str = "") -> Message:
    return Message(role=ROLE_TOOL, call_id=call_id, content=text, name=name)


def _unstored_result(action: items.WebAction) -> WebResult:
    if action.url:
        return WebResult("extract_page", json_text({"url": action.url}), _NOT_KEPT)
    return WebResult("web_search", json_text({"query": action.query or ""}), _NOT_KEPT)
