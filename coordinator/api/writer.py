"""What every dialect's writer shares. A whole reply is the folded stream."""

from collections.abc import Iterable, Sequence
from typing import Literal, Protocol

from msgspec import UNSET, Struct, UnsetType

from coordinator.errors import ApiError
from coordinator.events import Event, Finished, Output
from tutti_proto.generation_pb2 import FINISH_REASON_REPETITION, TokenLogprob

# Open WebUI fails on a line over 128 KiB, and JSON spends up to 6 bytes on a character.
MAX_CHUNK_TEXT = 8192
_JOINED_CHARACTERS = 1024  # joining copies the text, so it is done in short runs
_FLOOR = -9999.0  # OpenAI's value for minus infinity, which JSON lacks


class Writer(Protocol):
    """Writes the replies to one HTTP request in a dialect's format."""

    media_type: str

    def write(self, event: Event, choice: int) -> bytes:
        """The stream's bytes for this event, or none. Idle may come before Started."""

    def fail(self, error: ApiError) -> bytes:
        """The error event that ends a stream."""

    def whole(self, replies: Sequence[Sequence[Event]]) -> object:
        """The JSON body for each choice's events, from Started to Finished, without Idle."""


def split_text(text: str) -> list[str]:
    return [text[at : at + MAX_CHUNK_TEXT] for at in range(0, len(text), MAX_CHUNK_TEXT)]


def joined(last: Event, event: Event) -> bool:
    """Add plain text to the output before it: an event for each token takes 30 times the memory."""
    if not (type(last) is Output and type(event) is Output):
        return False
    if last.calls or event.calls or event.logprobs or (last.content and event.reasoning):
        return False
    if len(last.reasoning) + len(last.content) >= _JOINED_CHARACTERS:
        return False
    last.reasoning += event.reasoning
    last.content += event.content
    return True


def fold(events: Sequence[Event]) -> tuple[Output, Finished]:
    finished = events[-1]
    assert isinstance(finished, Finished)
    outputs = [event for event in events if isinstance(event, Output)]
    output = Output(
        reasoning="".join(output.reasoning for output in outputs),
        content="".join(output.content for output in outputs),
        calls=[call for output in outputs for call in output.calls],
        logprobs=[logprob for output in outputs for logprob in output.logprobs],
    )
    return output, finished


class ServingStats(Struct, kw_only=True):
    """The `tutti` field. `nodes` are those that served the reply, in order; `node` is the last."""

    node: str
    nodes: list[str]
    moves: int
    prompt_tokens: int
    cached_tokens: int
    cache_sources: dict[str, int] | UnsetType = UNSET  # responses stored earlier have none
    completion_tokens: int
    reasoning_tokens: int
    first_token_seconds: float
    decode_seconds: float
    tokens_per_second: float | None
    stop_reason: Literal["repetition"] | None
    warnings: list[str]  # what was asked for and not done


def stats_of(finished: Finished) -> ServingStats:
    usage, seconds, nodes = finished.usage, finished.decode_seconds, finished.nodes
    steps = usage.completion_tokens - 1
    return ServingStats(
        node=nodes[-1],
        nodes=list(nodes),
        moves=len(nodes) - 1,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens,
        cache_sources=usage.cache_sources,
        completion_tokens=usage.completion_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        first_token_seconds=round(finished.first_token_seconds, 6),
        decode_seconds=round(seconds, 6),
        tokens_per_second=round(steps / seconds, 2) if steps > 0 and seconds > 0 else None,
        stop_reason=stop_reason(finished),
        warnings=list(finished.warnings),
    )


class Timings(Struct, kw_only=True):
    """llama-server's `timings`. The prompt's time includes its wait in the queue."""

    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float
    draft_n: int | UnsetType = UNSET
    draft_n_accepted: int | UnsetType = UNSET


def timings_of(finished: Finished) -> Timings:
    usage, prefill, decode = finished.usage, finished.first_token_seconds, finished.decode_seconds
    computed, steps = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens - 1
    return Timings(
        cache_n=usage.cached_tokens,
        prompt_n=computed,
        prompt_ms=round(1000 * prefill, 3),
        prompt_per_token_ms=_ratio(1000 * prefill, computed),
        prompt_per_second=_ratio(computed, prefill),
        predicted_n=usage.completion_tokens,
        predicted_ms=round(1000 * decode, 3),
        predicted_per_token_ms=_ratio(1000 * decode, steps),
        predicted_per_second=_ratio(steps, decode),
        draft_n=finished.draft_tokens or UNSET,
        draft_n_accepted=finished.accepted_draft_tokens if finished.draft_tokens else UNSET,
    )


def _ratio(amount: float, per: float) -> float:
    return round(amount / per, 3) if amount > 0 and per > 0 else 0.0


def stop_reason(finished: Finished) -> Literal["repetition"] | None:
    """Tells a loop from a token limit, since no API has a finish reason for one."""
    return "repetition" if finished.reason == FINISH_REASON_REPETITION else None


class _TokenId(Struct, kw_only=True):
    id: int | UnsetType = UNSET  # only for llama-server's `n_probs`


class Alternative(_TokenId):
    token: str
    logprob: float
    bytes: list[int]


class Logprob(Alternative):
    top_logprobs: list[Alternative]


def token_logprobs(tokens: Iterable[TokenLogprob], with_ids: bool = False) -> list[Logprob]:
    def id_of(token: TokenLogprob) -> int | UnsetType:
        return token.token if with_ids and token.HasField("token") else UNSET

    return [
        Logprob(
            *_fields(token),
            [Alternative(*_fields(o), id=id_of(o)) for o in token.top],
            id=id_of(token),
        )
        for token in tokens
    ]


def _fields(token: TokenLogprob) -> tuple[str, float, list[int]]:
    return token.piece.decode(errors="replace"), max(_FLOOR, token.logprob), list(token.piece)
