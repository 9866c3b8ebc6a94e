"""The `tutti` field: how a reply was served, the same in every dialect."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from coordinator.events import Event, Finished, Moved, Started
from tutti_proto.generation_pb2 import FINISH_REASON_REPETITION


class Account(Struct, kw_only=True):
    """How one reply was served. `nodes` are those that had it, in order; `node` is the last."""

    node: str
    nodes: list[str]
    moves: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    first_token_seconds: float
    decode_seconds: float
    tokens_per_second: float | None
    stop_reason: Literal["repetition"] | None


def account(nodes: Sequence[str], finished: Finished) -> Account:
    usage, seconds = finished.usage, finished.decode_seconds
    steps = usage.completion_tokens - 1
    return Account(
        node=nodes[-1],
        nodes=list(nodes),
        moves=len(nodes) - 1,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens,
        completion_tokens=usage.completion_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        first_token_seconds=round(finished.first_token_seconds, 6),
        decode_seconds=round(seconds, 6),
        tokens_per_second=round(steps / seconds, 2) if steps > 0 and seconds > 0 else None,
        stop_reason=stop_reason(finished),
    )


def nodes_of(events: Iterable[Event]) -> list[str]:
    return [event.node for event in events if isinstance(event, Started | Moved)]


def stop_reason(finished: Finished) -> Literal["repetition"] | None:
    """What tells a loop from a token limit, since no API has a finish reason for one."""
    return "repetition" if finished.reason == FINISH_REASON_REPETITION else None
