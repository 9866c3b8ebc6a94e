"""A validated Responses request with its history, and the messages that a worker gets from it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from coordinator.api.content import Attachment, Part, content_fields, join_parts, only_text
from coordinator.api.context import RequestContext
from coordinator.api.conversation import ROLES, past_call
from coordinator.api.responses import items
from coordinator.api.responses.compaction import summary_message, uncompacted
from coordinator.api.responses.history import History, read_history
from coordinator.api.responses.items import Ids, ToolChoice
from coordinator.api.responses.request import ResponseRequest, request_for
from coordinator.api.responses.storage.record import WebResult
from coordinator.api.responses.tool_set import ToolSet
from coordinator.api.responses.tools import TOOL_SEARCH, flat_name, names_in
from coordinator.api.tools import ToolMode
from coordinator.api.wire import json_text
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import (
    ROLE_ASSISTANT,
    ROLE_SYSTEM,
    ROLE_TOOL,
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
    shown: list[items.Item]  # the history, less what compaction and truncation have dropped
    compacts: bool  # the reply is a compaction item

    @classmethod
    async def of(
        cls, ctx: RequestContext, body: ResponseRequest, compacts: bool = False
    ) -> "PreparedRequest":
        ids, given, hosted = Ids(), body.input_items(), ctx.services.settings.hosted_search
        if given and given[-1].kind == "compaction_trigger":
            given, compacts = given[:-1], True
        model = ctx.model(body.model)
        history = await read_history(ctx, body.previous_response_id, given, ids)
        tools = await ctx.offload(ToolSet, body.tools or (), history.items, hosted)
        return cls(body, model, ids, history, tools, uncompacted(history.items), compacts)

    def request(
        self, output: Sequence[items.Item] = (), used: int = 0, web: bool = True
    ) -> Request:
        """`output` is what earlier rounds gave, for `used` tokens."""
        body = self.body
        left = body.max_output_tokens and body.max_output_tokens - used
        messages = _plain_messages(body.instructions, [*self.shown, *output], self.history.lookups)
        request = request_for(body, self.model, messages, left)
        choice = body.tool_choice or "auto"
        self.tools.offer(
            request, _relaxed(choice) if output else choice, body.parallel_tool_calls, web
        )
        return request

    def shorten(self) -> bool:
        """If allowed, drop the oldest quarter of the turns. Instructions and the last turn stay."""
        roles = [item.role if isinstance(item, items.MessageItem) else "" for item in self.shown]
        turns = [index for index, role in enumerate(roles) if role == "user"]
        if self.body.truncation != "auto" or len(turns) < 2:
            return False
        cut = turns[max(len(turns) // 4, 1)]
        kept = [self.shown[i] for i in range(cut) if roles[i] in ("system", "developer")]
        self.shown = kept + self.shown[cut:]
        return True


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
    parts = (
        message
        for item in conversation
        for message in _messages(item, lookups)
        # Reasoning that only OpenAI can decrypt leaves an empty one.
        if message.role != ROLE_ASSISTANT or message.content or message.reasoning or message.calls
    )
    for role, group in groupby(parts, lambda message: message.role):
        run = list(group)
        messages += [_merged(run)] if role == ROLE_ASSISTANT else run
    return messages


def _merged(parts: list[Message]) -> Message:
    return Message(
        role=ROLE_ASSISTANT,
        reasoning="\n\n".join(filter(None, (part.reasoning for part in parts))),
        content="\n\n".join(filter(None, (part.content for part in parts))),
        calls=[call for part in parts for call in part.calls],
    )


def _messages(item: items.Item, lookups: Mapping[str, WebResult]) -> Iterator[Message]:
    match item:
        case items.MessageItem(role="assistant"):
            yield Message(role=ROLE_ASSISTANT, content=only_text(_parts(item.content)))
        case items.MessageItem():
            yield Message(role=ROLES[item.role], **content_fields(_parts(item.content)))
        case items.ReasoningItem():
            texts = [part.text for part in item.content] or [part.text for part in item.summary]
            yield Message(role=ROLE_ASSISTANT, reasoning=join_parts(texts))
        case items.FunctionCall(status="incomplete") | items.CustomCall(status="incomplete"):
            pass  # the token limit cut it, so it was never made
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
        case items.CompactionItem():
            yield summary_message(item)
        case items.WebSearchCall():
            lookup = lookups.get(item.id) or _unstored_result(item.action)
            yield _call(item.id, lookup.name, lookup.arguments)
            yield _result(item.id, lookup.result)


def _call(call_id: str, name: str, arguments: object) -> Message:
    return Message(role=ROLE_ASSISTANT, calls=[past_call(call_id, name, arguments)])


def _result(call_id: str, output: str | list[items.InputContent], name: str = "") -> Message:
    content = content_fields([output] if isinstance(output, str) else _parts(output))
    return Message(role=ROLE_TOOL, call_id=call_id, name=name, **content)


def _parts(content: Iterable[items.InputContent | items.OutputText]) -> Iterator[Part]:
    for part in content:
        if isinstance(part, items.InputImage):
            yield Attachment(
                "input", part.image_url, is_image=True, low_detail=part.detail == "low"
            )
        elif isinstance(part, items.InputFile):
            yield part.filename
            yield Attachment("input", part.file_data or part.file_url, is_image=False)
        else:
            yield part.text


def _unstored_result(action: items.WebAction) -> WebResult:
    if action.url:
        return WebResult("extract_page", json_text({"url": action.url}), _NOT_KEPT)
    return WebResult("web_search", json_text({"query": action.query or ""}), _NOT_KEPT)
