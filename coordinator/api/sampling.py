"""Sampling options and token limits, with the same ranges in every dialect."""

from collections import defaultdict
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from coordinator.api.errors import invalid
from coordinator.api.limits import (
    MAX_COPIED_BYTES,
    MAX_COPIED_ENTRIES,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOP_LOGPROBS,
    UINT32_MAX,
)
from tutti_proto.generation_pb2 import LoopGuard, Request, Sampling

T = TypeVar("T")

Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.1, le=10)]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
BiasPairs = list[tuple[TokenId | str, float | bool]]  # llama-server's form; false bans a token
Biases = dict[str, Annotated[float, Meta(ge=-100, le=100)] | bool] | BiasPairs
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
Stops = Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)]

_RANDOM_SEED = -1  # as in llama.cpp and Ollama
_MAX_TEMPERATURE = 100.0  # all but uniform, and its inverse is still a float32
_MAX_BIAS = 10_000.0  # as good as infinite, yet a banned token can still be forced by a grammar
_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that the choices of seeds 1 and 2 do not overlap


class LoopGuardOptions(Struct, forbid_unknown_fields=True):
    """A loop is a period of up to `max_period` tokens, `min_repeats` times over `min_tokens`."""

    enabled: bool | None = None
    max_period: Annotated[int, Meta(ge=1, le=1024)] | None = None
    min_repeats: Annotated[int, Meta(ge=2, le=1024)] | None = None
    min_tokens: Annotated[int, Meta(ge=2, le=65536)] | None = None


class SamplingOptions(Struct, kw_only=True):
    """Options that every dialect takes under these names. Unset ones take the model's defaults."""

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Share | None = None
    typical_p: Share | None = None
    seed: int | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    repeat_penalty: RepetitionPenalty | None = None
    repeat_last_n: Annotated[int, Meta(ge=-1)] | None = None
    logit_bias: Biases | None = None
    thinking_token_budget: Count | None = None
    loop_guard: bool | LoopGuardOptions | None = None


def new_request(
    options: SamplingOptions,
    max_tokens: int | None = None,
    stop: str | list[str] | None = None,
    thinking_budget: int | None = None,
) -> Request:
    """A request with all but its input and tools. `thinking_budget` is the dialect's spelling."""
    repeats = first_set(options.repetition_penalty, options.repeat_penalty)  # 0 can only mean none
    typical_p, window = _within(options.typical_p, 0, 1), first_set(options.repeat_last_n, -1) or 0
    return Request(
        max_tokens=_clamped(max_tokens),
        stop=[text for text in ([stop] if isinstance(stop, str) else stop or ()) if text],
        thinking_budget=_clamped(first_set(options.thinking_token_budget, thinking_budget)),
        loop_guard=_loop_guard(options.loop_guard),
        sampling=Sampling(
            logit_bias=_biases(options.logit_bias),
            repetition_penalty=None if repeats is None else _within(repeats or 1, 0.01, 100),
            presence_penalty=_within(options.presence_penalty, -100, 100),
            frequency_penalty=_within(options.frequency_penalty, -100, 100),
            temperature=_within(options.temperature, 0, _MAX_TEMPERATURE),
            top_k=_clamped(options.top_k),
            top_p=_within(options.top_p, 0, 1),
            min_p=_within(options.min_p, 0, 1),
            typical_p=None if typical_p == 1 else typical_p,
            repeat_last_n=None if window < 0 else min(window, 2**31),
            seed=None if options.seed in (None, _RANDOM_SEED) else (options.seed or 0) % 2**64,
        ),
    )


def _clamped(count: int | None) -> int | None:
    """A limit too large for the protocol is no limit in practice."""
    return None if count is None else min(max(count, 0), UINT32_MAX)


def _within(value: float | None, least: float, most: float) -> float | None:
    """Some dialects take any number."""
    return None if value is None else min(max(value, least), most)


def first_set(*spellings: T | None) -> T | None:
    return next((value for value in spellings if value is not None), None)


def ask_for_logprobs(request: Request, wanted: bool | None, alternatives: int | None) -> None:
    if wanted:
        request.top_logprobs = alternatives or 0
    elif alternatives:
        raise invalid("top_logprobs", "needs logprobs to be true.")


def fan_out(request: Request, choices: int) -> list[Request]:
    """One request for each choice. The first keeps the seed, so it equals the reply for n = 1."""
    if choices > 1:
        check_copies(request, choices)
    requests = [request]
    for index in range(1, choices):
        copy = Request()
        copy.CopyFrom(request)
        if request.sampling.HasField("seed"):
            copy.sampling.seed = (request.sampling.seed + index * _SEED_STRIDE) % 2**64
        requests.append(copy)
    return requests


def check_copies(request: Request, copies: int, extra_bytes: int = 0) -> None:
    messages = request.chat.messages
    entries = len(request.sampling.logit_bias) + sum(1 + len(each.calls) for each in messages)
    if request.ByteSize() * copies + extra_bytes > MAX_COPIED_BYTES:
        excess = f"{MAX_COPIED_BYTES >> 20} MiB"
    elif copies > 1 and entries * copies > MAX_COPIED_ENTRIES:
        excess = f"{MAX_COPIED_ENTRIES:,} messages, calls and biases"
    else:
        return
    raise invalid("n", f"the choices of this request would take over {excess}. Ask for fewer.")


def _biases(given: Biases | None) -> dict[int, float]:
    biases: dict[int, float] = defaultdict(float)
    for key, bias in given.items() if isinstance(given, dict) else given or ():
        if bias is True:
            raise invalid("logit_bias", "expected a number, or false to ban the token, got true.")
        biases[_token(key)] += -_MAX_BIAS if bias is False else bias
    return {token: min(max(bias, -_MAX_BIAS), _MAX_BIAS) for token, bias in biases.items()}


def is_token_id(key: str) -> bool:
    return key.isascii() and key.isdecimal() and len(key) < 10


def _token(key: int | str) -> int:
    if isinstance(key, str) and not is_token_id(key):
        raise invalid("logit_bias", f"{key!r:.40} is not a token id. /tokenize gives the ids.")
    return int(key)


def _loop_guard(options: bool | LoopGuardOptions | None) -> LoopGuard:
    if not isinstance(options, LoopGuardOptions):
        return LoopGuard(disabled=options is False)
    return LoopGuard(
        disabled=options.enabled is False,
        max_period=options.max_period or 0,
        min_repeats=options.min_repeats or 0,
        min_tokens=options.min_tokens or 0,
    )
