"""What Chat Completions and Completions replies share: the envelope around their choices."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from coordinator.api.errors import openai_error
from coordinator.api.wire import SSE, new_id, one_line, sse_data
from coordinator.api.writer import ServingStats, Timings, stats_of, stop_reason, timings_of
from coordinator.errors import ApiError
from coordinator.events import Event, Finished, Moved, Output, Started
from tutti_proto import generation_pb2 as pb

# An empty chunk follows it: client libraries hide the comment from an agent's idle timer.
KEEP_ALIVE = b": keep-alive\n\n"

FinishReason = Literal["stop", "length", "tool_calls"]

_FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
    pb.FINISH_REASON_REPETITION: "length",
}


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Envelope(Struct, tag_field="object"):
    id: str
    created: int
    model: str
    usage: CompletionUsage
    timings: Timings
    tutti: ServingStats


class ChoiceFinish(Struct, kw_only=True):
    index: int
    finish_reason: FinishReason
    stop_reason: Literal["repetition"] | None


def finish_fields(finished: Finished, index: int) -> dict[str, Any]:
    """The fields of an `ChoiceFinish`."""
    return {
        "index": index,
        "finish_reason": _FINISH_REASONS[finished.reason],
        "stop_reason": stop_reason(finished),
    }


class ChoicesWriter(ABC):
    media_type = SSE
    id_prefix: str
    chunk_object: str

    def __init__(self, model: str, prompts: int, n: int, include_usage: bool) -> None:
        self._envelope: dict[str, Any] = {
            "id": new_id(self.id_prefix),
            "created": int(time.time()),
            "model": model,
        }
        head = one_line({**self._envelope, "object": self.chunk_object})[:-1]
        self._head = b'data: %b,"choices":[' % head
        self._n = n
        self._choices = prompts * n
        self._include_usage = include_usage
        self._begun: set[int] = set()
        self._finished: dict[int, Finished] = {}

    @abstractmethod
    def _output(self, output: Output, choice: int) -> bytes:
        """The chunks for some output."""

    @abstractmethod
    def _blank(self, first: bool) -> dict[str, object]:
        """A choice's fields in a chunk that adds no output."""

    def write(self, event: Event, choice: int) -> bytes:
        if type(event) is Output:
            return self._output(event, choice)
        if isinstance(event, Finished):
            return self._finish(event, choice)
        fields = self._blank(first=choice not in self._begun)
        self._begun.add(choice)
        if isinstance(event, Started | Moved):
            note = {"node" if isinstance(event, Started) else "moved_to": event.node}
            return self._chunk(choice, fields, tutti=note)
        return KEEP_ALIVE + self._chunk(choice, fields)

    def fail(self, error: ApiError) -> bytes:
        return sse_data(openai_error(error))

    def _chunk(self, choice: int, fields: dict[str, object], **extensions: object) -> bytes:
        body = one_line({"index": choice, "finish_reason": None} | fields)
        return self._event(body, **extensions)

    def _event(self, choices: bytes, **fields: object) -> bytes:
        rest = b"," + one_line(fields)[1:] if fields else b"}"
        return b"%b%b]%b\n\n" % (self._head, choices, rest)

    def _finish(self, finished: Finished, choice: int) -> bytes:
        self._finished[choice] = finished
        fields = self._blank(first=False) | finish_fields(finished, choice)
        chunk = self._chunk(choice, fields, timings=timings_of(finished), tutti=stats_of(finished))
        if len(self._finished) < self._choices:
            return chunk
        if self._include_usage:
            finishes = [self._finished[index] for index in range(self._choices)]
            chunk += self._event(b"", usage=self._usage(finishes), timings=timings_of(finishes[0]))
        return chunk + b"data: [DONE]\n\n"

    def _summary(self, replies: Sequence[Sequence[Event]]) -> dict[str, Any]:
        """All of a whole reply but its choices."""
        finishes = [end for events in replies if isinstance(end := events[-1], Finished)]
        return self._envelope | {
            "usage": self._usage(finishes),
            "timings": timings_of(finishes[0]),
            "tutti": stats_of(finishes[0]),
        }

    def _usage(self, finishes: Sequence[Finished]) -> CompletionUsage:
        usages = [finished.usage for finished in finishes]
        prompts = usages[:: self._n]  # a prompt counts once, however many choices it has
        prompt_tokens = sum(usage.prompt_tokens for usage in prompts)
        completion_tokens = sum(usage.completion_tokens for usage in usages)
        return CompletionUsage(
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            total_tokens=prompt_tokens + completion_tokens,
            prompt_tokens_details=PromptDetails(sum(usage.cached_tokens for usage in prompts)),
            completion_tokens_details=CompletionDetails(sum(u.reasoning_tokens for u in usages)),
        )
