"""Writes Messages replies."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from coordinator.api.conversation import arguments_object
from coordinator.api.errors import anthropic_error
from coordinator.api.wire import SSE, json_text, new_id, one_line, sse_event
from coordinator.api.writer import ServingStats, split_text, stats_of
from coordinator.errors import ApiError
from coordinator.events import CallDelta, Event, Finished, Idle, Output, Started, Usage
from tutti_proto import generation_pb2 as pb

# Clients drop a thinking block that has no signature. Ours are plain text, so none is checked.
_SIGNATURE = "dHV0dGk="
_DELTA = (
    b"event: content_block_delta\ndata: "
    b'{"type":"content_block_delta","index":%d,"delta":{"type":"%b_delta","%b":%b}}\n\n'
)


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str = _SIGNATURE


class TextBlock(Struct, tag="text"):
    text: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


ReplyBlock = ThinkingBlock | TextBlock | ToolUseBlock


class OutputDetails(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    input_tokens: int  # those that were not cached
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: OutputDetails


class AnthropicMessage(Struct, tag="message", kw_only=True):
    id: str
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[ReplyBlock]
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: MessageUsage
    tutti: ServingStats | UnsetType = UNSET


class MessageWriter:
    media_type = SSE

    def __init__(
        self, model: str, max_tokens: int, shows_thinking: bool, keep_alive: float
    ) -> None:
        self._id = new_id("msg_")
        self._model = model
        self._max_tokens = max_tokens
        self._shows_thinking = shows_thinking  # some models reason even when asked not to
        self._keep_alive = keep_alive
        self._pinged_at = 0.0
        self._index = -1
        self._open = b""  # the kind of delta that the open block takes, if there is one
        self._call_id: str | None = None

    def write(self, event: Event, choice: int) -> bytes:
        if type(event) is Output:
            written = self._thinking(event.reasoning) if event.reasoning else b""
            if event.content:
                written += self._text(b"text", event.content)
            for call in event.calls:
                written += self._call(call)
            return written
        if isinstance(event, CallDelta):
            return self._call_delta(event)
        if isinstance(event, Started):
            usage = _usage(Usage(prompt_tokens=event.prompt_tokens))
            message = AnthropicMessage(id=self._id, model=self._model, content=[], usage=usage)
            return _event("message_start", message=message)
        if isinstance(event, Finished):
            delta = _event(
                "message_delta",
                delta=self._finish_fields(event),
                usage=_usage(event.usage),
                tutti=stats_of(event),
            )
            return self._close() + delta + _event("message_stop")
        if isinstance(event, Idle):
            return self._ping()
        return b""

    def fail(self, error: ApiError) -> bytes:
        return sse_event("error", anthropic_error(error))

    def whole(self, replies: Sequence[Sequence[Event]]) -> AnthropicMessage:
        *events, finished = replies[0]
        assert isinstance(finished, Finished)
        return AnthropicMessage(
            id=self._id,
            model=self._model,
            content=list(_blocks(events, self._shows_thinking)),
            usage=_usage(finished.usage),
            tutti=stats_of(finished),
            **self._finish_fields(finished),
        )

    def _ping(self) -> bytes:
        """Anthropic's libraries hide a ping from their callers, but pass on an empty delta."""
        self._pinged_at = time.monotonic()
        return _event("ping") + (self._delta("") if self._open else b"")

    def _thinking(self, text: str) -> bytes:
        if self._shows_thinking:
            return self._text(b"thinking", text)
        # No Idle comes while tokens do.
        return self._ping() if time.monotonic() - self._pinged_at >= self._keep_alive else b""

    def _text(self, kind: bytes, text: str) -> bytes:
        start = b""
        if self._open != kind:
            start = self._start(kind, TextBlock("") if kind == b"text" else ThinkingBlock("", ""))
        return start + self._delta(text)

    def _call(self, call: pb.ToolCall) -> bytes:
        if call.id == self._call_id:  # its deltas have said it all
            return self._close()
        whole = CallDelta(call.id, call.name, json_text(arguments_object(call)))
        return self._call_delta(whole) + self._close()

    def _call_delta(self, delta: CallDelta) -> bytes:
        start = b""
        if delta.id != self._call_id:
            self._call_id = delta.id
            start = self._start(b"input_json", ToolUseBlock(delta.id, delta.name, {}))
        return start + b"".join(map(self._delta, split_text(delta.arguments)))

    def _delta(self, text: str) -> bytes:
        key = b"partial_json" if self._open == b"input_json" else self._open
        return _DELTA % (self._index, self._open, key, one_line(text))

    def _start(self, kind: bytes, block: ReplyBlock) -> bytes:
        closing = self._close()
        self._open = kind
        self._index += 1
        return closing + _event("content_block_start", index=self._index, content_block=block)

    def _close(self) -> bytes:
        kind, self._open = self._open, b""
        if not kind:
            return b""
        stop = _event("content_block_stop", index=self._index)
        if kind != b"thinking":
            return stop
        return _DELTA % (self._index, b"signature", b"signature", one_line(_SIGNATURE)) + stop

    def _finish_fields(self, finished: Finished) -> dict[str, Any]:
        if finished.reason == pb.FINISH_REASON_TOOL_CALLS:
            reason = "tool_use"
        elif finished.reason == pb.FINISH_REASON_STOP:
            reason = "stop_sequence" if finished.stop_string else "end_turn"
        elif finished.reason == pb.FINISH_REASON_LENGTH and (
            finished.usage.completion_tokens < self._max_tokens
        ):
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        sequence = finished.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}


def _event(name: str, **fields: object) -> bytes:
    return sse_event(name, {"type": name, **fields})


def _usage(usage: Usage) -> MessageUsage:
    return MessageUsage(
        input_tokens=usage.prompt_tokens - usage.cached_tokens,
        cache_read_input_tokens=usage.cached_tokens,
        cache_creation_input_tokens=0,
        output_tokens=usage.completion_tokens,
        output_tokens_details=OutputDetails(usage.reasoning_tokens),
    )


def _blocks(events: Sequence[Event], shows_thinking: bool) -> Iterator[ReplyBlock]:
    """The blocks that a client would build from the stream."""
    pieces: list[tuple[type, Any]] = []
    for event in events:
        if isinstance(event, Output):
            thinking = event.reasoning if shows_thinking else ""
            pieces += [(ThinkingBlock, thinking), (TextBlock, event.content)]
            pieces += [(ToolUseBlock, call) for call in event.calls]
    for kind, run in groupby((piece for piece in pieces if piece[1]), key=lambda piece: piece[0]):
        if kind is ToolUseBlock:
            yield from (ToolUseBlock(c.id, c.name, arguments_object(c)) for _, c in run)
        else:
            yield kind("".join(text for _, text in run))
