"""A completion in llama-server's own shape, streamed or whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from coordinator.api.errors import openai_error
from coordinator.api.openai.choices import KEEP_ALIVE
from coordinator.api.wire import SSE, sse_data
from coordinator.api.writer import (
    Logprob,
    ServingStats,
    Timings,
    fold,
    stats_of,
    timings_of,
    token_logprobs,
)
from coordinator.cluster.generation import GenerationStream
from coordinator.errors import ApiError
from coordinator.events import CUT_SHORT, Event, Finished, Idle, Output
from tutti_proto.cluster_pb2 import ModelInfo


class CompletionChunk(Struct, kw_only=True):
    index: int
    content: str
    tokens: list[int]
    id_slot: int = -1
    stop: bool = False
    tokens_predicted: int
    tokens_evaluated: int
    completion_probabilities: list[Logprob] | UnsetType = UNSET


class CompletionResult(CompletionChunk, kw_only=True):
    model: str
    prompt: str
    generation_settings: dict[str, Any]
    tokens_cached: int
    has_new_line: bool
    truncated: bool
    stop_type: Literal["eos", "word", "limit"]
    stopping_word: str
    timings: Timings
    tutti: ServingStats


@dataclass
class Choice:
    stream: GenerationStream
    prompt: str
    settings: dict[str, Any]
    tokens_sent: int = 0
    has_new_line: bool = False


@dataclass
class ResultWriter:
    model: ModelInfo
    choices: Sequence[Choice]
    with_tokens: bool
    response_fields: Sequence[str]
    media_type: str = SSE

    def write(self, event: Event, choice: int) -> bytes:
        if isinstance(event, Output):
            return sse_data(CompletionChunk(**self._chunk(event, choice)))
        if isinstance(event, Finished):
            return sse_data(self._result(Output(), event, choice))
        return KEEP_ALIVE + self.write(Output(), choice) if isinstance(event, Idle) else b""

    def fail(self, error: ApiError) -> bytes:
        return sse_data(openai_error(error))

    def whole(self, replies: Sequence[Sequence[Event]]) -> object:
        results = [self._result(*fold(events), index) for index, events in enumerate(replies)]
        return results if len(results) > 1 else results[0]

    def _chunk(self, output: Output, index: int) -> dict[str, Any]:
        """The fields of a CompletionChunk. Its ids may run ahead of its text."""
        choice = self.choices[index]
        tokens = choice.stream.token_ids[choice.tokens_sent :]
        choice.tokens_sent += len(tokens)
        choice.has_new_line |= "\n" in output.content
        return {
            "index": index,
            "content": output.content,
            "tokens": list(tokens) if self.with_tokens else [],
            "tokens_predicted": choice.tokens_sent,
            "tokens_evaluated": choice.stream.usage.prompt_tokens,
            "completion_probabilities": token_logprobs(output.logprobs, with_ids=True) or UNSET,
        }

    def _result(self, output: Output, finished: Finished, index: int) -> object:
        choice, usage, cut = self.choices[index], finished.usage, finished.reason in CUT_SHORT
        is_full = 0 < self.model.context <= usage.prompt_tokens + usage.completion_tokens
        result = CompletionResult(
            **self._chunk(output, index),
            stop=True,
            model=self.model.name,
            prompt=choice.prompt,
            generation_settings=choice.settings,
            tokens_cached=usage.cached_tokens,
            has_new_line=choice.has_new_line,
            truncated=finished.truncated or (cut and is_full),
            stop_type="limit" if cut else "word" if finished.stop_string else "eos",
            stopping_word=finished.stop_string,
            timings=timings_of(finished),
            tutti=stats_of(finished),
        )
        return _selected(result, self.response_fields) if self.response_fields else result


def _selected(result: CompletionResult, paths: Sequence[str]) -> dict[str, Any]:
    """Each path that exists, such as `timings/prompt_n`, as a key of its own."""
    whole, found = msgspec.to_builtins(result), {}
    for path in paths:
        value = whole
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            found[path] = value
    return found
