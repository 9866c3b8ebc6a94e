"""Chat Completions: the endpoint and its replies."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec import UNSET, Struct, UnsetType
from starlette.responses import Response

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.errors import invalid
from coordinator.api.openai.chat_request import ChatRequest, chat_request
from coordinator.api.openai.choices import (
    ChoiceFinish,
    ChoicesWriter,
    Envelope,
    finish_fields,
)
from coordinator.api.openai.options import prepare
from coordinator.api.sampling import fan_out
from coordinator.api.wire import SSE, one_line
from coordinator.api.writer import Logprob, fold, split_text, token_logprobs
from coordinator.events import CallDelta, Event, Output
from tutti_proto.generation_pb2 import ToolCall

router = APIRouter()

_REASONING_HEADER = "X-Tutti-Reasoning-Field"


class CalledFunction(Struct):
    name: str
    arguments: str


class ChatCall(Struct, tag_field="type", tag="function"):
    id: str
    function: CalledFunction


class AssistantMessage(Struct, tag_field="role", tag="assistant"):
    """Reasoning is in `reasoning_content`, or in `reasoning`: see X-Tutti-Reasoning-Field."""

    content: str | None
    refusal: None = None
    reasoning_content: str | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET
    tool_calls: list[ChatCall] | UnsetType = UNSET


class ChatLogprobs(Struct):
    content: list[Logprob]
    refusal: None = None


class ChatChoice(ChoiceFinish, kw_only=True):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(Envelope, tag="chat.completion"):
    choices: list[ChatChoice]


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, model: str, reasoning_field: str) -> None:
        super().__init__(model, 1, body.choices, body.include_usage)
        self._with_logprobs = body.logprobs or body.n_probs
        self._with_ids = bool(body.n_probs)
        self._reasoning_field = reasoning_field
        self._reasoning_key = reasoning_field.encode()
        self._call_indices: dict[int, dict[str, int]] = defaultdict(dict)  # by choice and call id

    def write(self, event: Event, choice: int) -> bytes:
        if type(event) is Output:
            return self._output(event, choice)
        return (
            self._call(event, choice) if type(event) is CallDelta else super().write(event, choice)
        )

    def _blank(self, first: bool) -> dict[str, object]:
        return {"delta": {"role": "assistant", "content": "", "refusal": None} if first else {}}

    def _output(self, output: Output, choice: int) -> bytes:
        chunks = b""
        if output.reasoning:
            chunks = self._text(choice, self._reasoning_key, output.reasoning)
        if output.logprobs:
            logprobs = self._logprobs(output)
            delta = {"content": output.content}
            chunks += self._chunk(choice, {"delta": delta, "logprobs": logprobs})
        elif output.content:
            chunks += self._text(choice, b"content", output.content)
        for call in output.calls:
            chunks += self._call(call, choice)
        return chunks

    def _logprobs(self, output: Output) -> ChatLogprobs:
        return ChatLogprobs(token_logprobs(output.logprobs, self._with_ids))

    def _text(self, choice: int, key: bytes, text: str) -> bytes:
        """Nearly every chunk is one of these, so it is filled in rather than encoded."""
        form = b'%b{"index":%d,"delta":{"%b":%b},"finish_reason":null}]}\n\n'
        return form % (self._head, choice, key, one_line(text))

    def _call(self, call: ToolCall | CallDelta, choice: int) -> bytes:
        indices = self._call_indices[choice]
        is_new = call.id not in indices
        if not is_new and not isinstance(call, CallDelta):
            return b""  # its deltas have said it all
        index = indices.setdefault(call.id, len(indices))
        deltas: list[dict[str, Any]] = [
            {"index": index, "function": {"arguments": text}}
            for text in split_text(call.arguments) or [""]
        ]
        if is_new:
            function = {"name": call.name, **deltas[0]["function"]}
            deltas[0] = {"index": index, "id": call.id, "type": "function", "function": function}
        return b"".join(self._chunk(choice, {"delta": {"tool_calls": [d]}}) for d in deltas)

    def whole(self, replies: Sequence[Sequence[Event]]) -> ChatCompletion:
        choices = [self._choice(events, index) for index, events in enumerate(replies)]
        return ChatCompletion(choices=choices, **self._summary(replies))

    def _choice(self, events: Sequence[Event], index: int) -> ChatChoice:
        output, finished = fold(events)
        calls = [
            ChatCall(call.id, CalledFunction(call.name, call.arguments)) for call in output.calls
        ]
        content = None if calls and not output.content else output.content
        message = AssistantMessage(content, tool_calls=calls or UNSET)
        if output.reasoning:
            setattr(message, self._reasoning_field, output.reasoning)
        logprobs = self._logprobs(output) if self._with_logprobs else None
        return ChatChoice(message=message, logprobs=logprobs, **finish_fields(finished, index))


@router.add("POST", "/v1/chat/completions", ChatCompletion, SSE)
async def create_chat_completion(ctx: RequestContext, body: ChatRequest) -> Response:
    """Answer a conversation."""
    model, reasoning_field = ctx.model(body.model), _reasoning_field(ctx)
    await prepare(ctx, model, body)
    request = await ctx.translate(model, chat_request, body, model)
    request.call_pieces = bool(body.stream)
    requests = await ctx.offload(fan_out, request, body.choices)
    writer = ChatWriter(body, model.name, reasoning_field)
    return ctx.generate(model, requests, writer, body.stream)


def _reasoning_field(ctx: RequestContext) -> str:
    asked = ctx.http.headers.get(_REASONING_HEADER, "").strip().lower()
    if asked not in ("", "reasoning", "reasoning_content"):
        raise invalid(
            _REASONING_HEADER, f"{asked!r:.80} is not one of reasoning, reasoning_content."
        )
    return asked or ctx.caller.reasoning_field or ctx.services.settings.reasoning_field
