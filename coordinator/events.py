"""The one stream that every API dialect writes out, whichever workers produced it."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from tutti_proto.generation_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_REPETITION,
    FinishReason,
    TokenLogprob,
    ToolCall,
)

CUT_SHORT = (FINISH_REASON_LENGTH, FINISH_REASON_REPETITION)
CACHE_SOURCES = ("device", "ram", "disk", "peer")


@dataclass(slots=True)
class Started:
    """A worker has accepted the request. Comes once, before any output."""

    node: str
    prompt_tokens: int


@dataclass(slots=True)
class PromptLogprobs:
    """More of the prompt's tokens, if the request asks for `prompt_logprobs`.

    All come after Started and before any output. The very first token has only its piece and id.
    """

    logprobs: Sequence[TokenLogprob]


@dataclass(slots=True)
class Output:
    """Read in the order of its fields. At least one is not empty, and calls have their ids."""

    reasoning: str = ""
    content: str = ""
    calls: Sequence[ToolCall] = ()
    logprobs: Sequence[TokenLogprob] = ()


@dataclass(slots=True)
class CallDelta:
    """More of a long call's arguments, if the request asks for `call_pieces`.

    No output comes between a call's deltas. The whole call follows in an Output with the same id,
    and they add up to its arguments. If the reply is cut first, it never follows.
    """

    id: str
    name: str
    arguments: str


@dataclass(slots=True)
class Moved:
    """The reply goes on from another node."""

    node: str


@dataclass(slots=True)
class Idle:
    """Nothing has been sent for a while, so a stream needs a keep-alive. May precede Started."""


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cache_sources: dict[str, int] = field(default_factory=dict)  # they add up to `cached_tokens`

    def __add__(self, other: "Usage") -> "Usage":
        sources = Counter(self.cache_sources)
        sources.update(other.cache_sources)
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.cached_tokens + other.cached_tokens,
            self.completion_tokens + other.completion_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            dict(sources),
        )


@dataclass(slots=True)
class Finished:
    """The last event of a reply that did not fail."""

    reason: FinishReason.ValueType
    usage: Usage
    stop_string: str = ""
    first_token_seconds: float = 0.0  # from the request's arrival
    decode_seconds: float = 0.0  # from the first token to the last
    nodes: Sequence[str] = ()  # that accepted it, in order
    warnings: Sequence[str] = ()  # what the worker changed or ignored in the request
    truncated: bool = False  # part of the input was left out, to fit the context
    draft_tokens: int = 0  # that the last worker verified
    accepted_draft_tokens: int = 0
    # Only if the request asks for `return_tokens`. The reply's include its stop token.
    prompt_ids: Sequence[int] = ()
    reply_ids: Sequence[int] = ()


Event = Started | PromptLogprobs | Output | CallDelta | Moved | Idle | Finished


class EventStream(Protocol):
    """One reply's events. Raises ApiError if it is refused or fails."""

    def __aiter__(self) -> AsyncIterator[Event]: ...

    def cancel(self) -> None:
        """Stop generating, and wake the iterator. May be called again, and after the end."""
