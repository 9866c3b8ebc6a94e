"""Writes Ollama's replies: a line of JSON for each event, or one for them all."""

import time
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from coordinator.api.account import Account, account, nodes_of
from coordinator.api.conversation import arguments_object
from coordinator.api.errors import OllamaError
from coordinator.api.fold import fold
from coordinator.api.logprobs import Logprob, token_logprobs
from coordinator.api.wire import NDJSON, one_line, timestamp
from coordinator.errors import ApiError
from coordinator.events import Event, Finished, Moved, Output, Started
from tutti_proto.generation_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_REPETITION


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
    done_reason: Literal["stop", "length", "load"] | None = None
    total_duration: int | None = None
    load_duration: int | None = None
    prompt_eval_count: int | None = None
    prompt_eval_duration: int | None = None
    eval_count: int | None = None
    eval_duration: int | None = None
    tutti: Account | None = None


class LineWriter:
    media_type = NDJSON

    def __init__(self, model: str, chat: bool) -> None:
        self._model = model
        self._chat = chat
        self._created = timestamp(time.time())
        self._nodes: list[str] = []
        self._calls_sent = 0

    def write(self, event: Event, choice: int) -> bytes:
        if type(event) is Output:
            line = self._line(event)
        elif isinstance(event, Finished):
            line = self._last_line(Output(), event, self._nodes)
        elif isinstance(event, Started | Moved):
            self._nodes.append(event.node)
            return b""
        else:
            line = self._line(Output())  # a keep-alive: Ollama's client fails on a blank line
        return one_line(line) + b"\n"

    def fail(self, error: ApiError) -> bytes:
        return one_line(OllamaError(error.message)) + b"\n"

    def whole(self, replies: Sequence[Sequence[Event]]) -> Line:
        return self._last_line(*fold(replies[0]), nodes_of(replies[0]))

    def loaded(self) -> Line:
        line = self._line(Output())
        line.done, line.done_reason = True, "load"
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

    def _last_line(self, output: Output, finished: Finished, nodes: Sequence[str]) -> Line:
        line = self._line(output)
        cut = finished.reason in (FINISH_REASON_LENGTH, FINISH_REASON_REPETITION)
        line.done, line.done_reason = True, "length" if cut else "stop"
        line.tutti = account(nodes, finished)
        line.prompt_eval_count = finished.usage.prompt_tokens
        line.eval_count = finished.usage.completion_tokens
        # Clients divide by these two.
        line.prompt_eval_duration = max(round(finished.first_token_seconds * 1e9), 1)
        line.eval_duration = max(round(finished.decode_seconds * 1e9), 1)
        line.load_duration = 0
        line.total_duration = line.prompt_eval_duration + line.eval_duration
        return line
