"""Ollama's /api/chat and /api/generate: a line of JSON for each event, or one for them all."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from msgspec import Struct
from starlette.responses import Response

from coordinator.api.context import RequestContext
from coordinator.api.conversation import arguments_object
from coordinator.api.endpoint import APIRouter
from coordinator.api.errors import OllamaError
from coordinator.api.ollama.keep_alive import granted, load_or_unload
from coordinator.api.ollama.request import (
    GenerateRequest,
    OllamaChatRequest,
    OllamaRequest,
    chat_request,
    generate_request,
)
from coordinator.api.wire import NDJSON, one_line, timestamp
from coordinator.api.writer import Logprob, ServingStats, fold, stats_of, token_logprobs
from coordinator.errors import ApiError
from coordinator.events import CUT_SHORT, Event, Finished, Idle, Output
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import Request

Body = TypeVar("Body", bound=OllamaRequest)

router = APIRouter(response_format="format", reasoning_effort="think", stop="options.stop")


class OllamaFunction(Struct):
    index: int
    name: str
    arguments: dict[str, Any]


class OllamaCall(Struct):
    id: str
    function: OllamaFunction


class OllamaMessage(Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str
    thinking: str | None = None
    tool_calls: list[OllamaCall] | None = None


class Line(Struct, omit_defaults=True):
    """Chat fills `message`; generate fills `response` and `thinking`. Times are in nanoseconds."""

    model: str
    created_at: str
    done: bool
    message: OllamaMessage | None = None
    response: str | None = None
    thinking: str | None = None
    logprobs: list[Logprob] | None = None
    done_reason: Literal["stop", "length", "load", "unload"] | None = None
    context: list[int] | None = None
    total_duration: int | None = None
    load_duration: int | None = None
    prompt_eval_count: int | None = None
    prompt_eval_duration: int | None = None
    eval_count: int | None = None
    eval_duration: int | None = None
    tutti: ServingStats | None = None


class LineWriter:
    media_type = NDJSON

    def __init__(self, model: str, chat: bool) -> None:
        self._model = model
        self._chat = chat
        self._created = timestamp(time.time())
        self._calls_sent = 0

    def write(self, event: Event, choice: int) -> bytes:
        if type(event) is Output:
            line = self._line(event)
        elif isinstance(event, Finished):
            line = self._last_line(Output(), event)
        elif isinstance(event, Idle):
            line = self._line(Output())  # Ollama's client fails on a blank line
        else:
            return b""
        return one_line(line) + b"\n"

    def fail(self, error: ApiError) -> bytes:
        return one_line(OllamaError(error.message)) + b"\n"

    def whole(self, replies: Sequence[Sequence[Event]]) -> Line:
        return self._last_line(*fold(replies[0]))

    def empty(self, reason: Literal["load", "unload"]) -> Line:
        line = self._line(Output())
        line.done, line.done_reason = True, reason
        return line

    def _line(self, output: Output) -> Line:
        line = Line(self._model, self._created, done=False)
        if output.logprobs:
            line.logprobs = token_logprobs(output.logprobs)
        if not self._chat:
            line.response, line.thinking = output.content, output.reasoning or None
            return line
        line.message = OllamaMessage("assistant", output.content, output.reasoning or None)
        if output.calls:
            line.message.tool_calls = [
                OllamaCall(call.id, OllamaFunction(index, call.name, arguments_object(call)))
                for index, call in enumerate(output.calls, self._calls_sent)
            ]
            self._calls_sent += len(output.calls)
        return line

    def _last_line(self, output: Output, finished: Finished) -> Line:
        line = self._line(output)
        line.done, line.done_reason = True, "length" if finished.reason in CUT_SHORT else "stop"
        line.context = [*finished.prompt_ids, *finished.reply_ids] or None
        line.tutti = stats_of(finished)
        line.prompt_eval_count = finished.usage.prompt_tokens
        line.eval_count = finished.usage.completion_tokens
        # Clients divide by these two.
        line.prompt_eval_duration = max(round(finished.first_token_seconds * 1e9), 1)
        line.eval_duration = max(round(finished.decode_seconds * 1e9), 1)
        line.load_duration = 0
        line.total_duration = line.prompt_eval_duration + line.eval_duration
        return line


@router.add("POST", "/api/chat", Line, NDJSON)
async def ollama_chat(ctx: RequestContext, body: OllamaChatRequest) -> Response | Line:
    """Answer a conversation, in Ollama's dialect. Without messages, load or unload the model."""
    return await _answer(ctx, body, chat_request if body.messages else None)


@router.add("POST", "/api/generate", Line, NDJSON, messages="prompt")
async def ollama_generate(ctx: RequestContext, body: GenerateRequest) -> Response | Line:
    """Answer one prompt, in Ollama's dialect. Without a prompt, load or unload the model."""
    has_input = body.prompt or body.images or body.suffix
    return await _answer(ctx, body, generate_request if has_input else None)


async def _answer(
    ctx: RequestContext, body: Body, to_request: Callable[[Body, ModelInfo], Request] | None
) -> Response | Line:
    model = ctx.model(body.model)
    writer = LineWriter(body.model or model.name, chat=isinstance(body, OllamaChatRequest))
    if to_request is None:
        return writer.empty(await load_or_unload(ctx, model, body.keep_alive))
    request = await ctx.translate(model, to_request, body, model)
    if (keep_alive := granted(ctx, body.keep_alive)) is not None:
        request.keep_alive = keep_alive
    return ctx.generate(model, [request], writer, body.stream is not False)
