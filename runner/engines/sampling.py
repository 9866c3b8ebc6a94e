"""Choosing a token from logits, with the meaning and order given in generation.proto."""

import math
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import Job, Logprobs, Sampling

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

_MASK64 = (1 << 64) - 1
_BLOCK = 512
# Below this, a temperature is greedy in all but name, and its inverse could overflow.
_COLDEST = 1e-6


class SamplingError(Exception):
    """No token can be chosen. It ends one job, never its neighbours."""


def uniform(seed: int, position: int) -> float:
    """The draw in [0, 1) for a reply's token number `position`, counted from 0.

    It has no state, so batching, speculation, preemption and failover cannot shift it.
    """
    return (_mix(_mix(seed) + position * 0x9E3779B97F4A7C15) >> 11) / (1 << 53)


def _mix(value: int) -> int:
    """SplitMix64's finaliser."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK64
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK64
    return value ^ value >> 31


class Sampler:
    """Chooses one job's tokens."""

    def __init__(self, job: Job) -> None:
        self._job = job
        settings = job.sampling
        self._bias_ids = np.fromiter(settings.logit_bias, np.intp)
        self._biases = np.fromiter(settings.logit_bias.values(), np.float32)
        self._adjusts = bool(
            settings.logit_bias
            or settings.repetition_penalty != 1
            or settings.presence_penalty
            or settings.frequency_penalty
        )
        self._counted = 0
        self._seen: set[int] = set()
        self._in_reply: Counter[int] = Counter()

    def sample(self, logits: Floats) -> tuple[int, Logprobs | None]:
        """Choose what follows the job's tokens, under its mask. `logits` is left as it is."""
        job = self._job
        draw = uniform(job.sampling.seed, len(job.tokens) - job.prompt_length)
        adjusted = self._adjusted(logits) if self._adjusts else logits
        token = choose(adjusted, job.next.mask, job.sampling, draw)
        if job.top_logprobs is None:
            return token, None
        return token, logprobs(logits, token, job.top_logprobs)

    def _adjusted(self, logits: Floats) -> Floats:
        job, settings = self._job, self._job.sampling
        self._seen.update(job.tokens[self._counted :])
        self._in_reply.update(job.tokens[max(self._counted, job.prompt_length) :])
        self._counted = len(job.tokens)

        logits = logits.copy()
        known = self._bias_ids < len(logits)
        logits[self._bias_ids[known]] += self._biases[known]
        if (penalty := settings.repetition_penalty) != 1:
            ids = np.fromiter(self._seen, np.intp)
            logits[ids] *= np.where(logits[ids] > 0, 1 / penalty, penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            counts = np.fromiter(self._in_reply.values(), np.float32)
            ids = np.fromiter(self._in_reply, np.intp)
            logits[ids] -= settings.presence_penalty + settings.frequency_penalty * counts
        return logits


def choose(logits: Floats, mask: NDArray[np.int32] | None, settings: Sampling, draw: float) -> int:
    """Apply mask, temperature, top-k, top-p and min-p, then invert the CDF in token-id order."""
    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[best]):
        raise SamplingError("the model's logits are not numbers; its weights may be damaged")
    greedy = settings.temperature < _COLDEST or settings.top_k == 1
    if greedy and (mask is None or allows(mask, best)):
        return best
    if mask is None:
        return _draw(logits, logits[best], settings, draw)

    bits = np.unpackbits(mask.view(np.uint8), bitorder="little")[: len(logits)]
    allowed = np.flatnonzero(bits.view(np.bool_))
    logits = logits.take(allowed)
    if not len(allowed) or not math.isfinite(peak := logits.max()):
        raise SamplingError("the grammar allows no token that the model can write here")
    return int(allowed[logits.argmax() if greedy else _draw(logits, peak, settings, draw)])


def allows(mask: NDArray[np.int32], token: int) -> bool:
    return token >> 5 < len(mask) and bool(int(mask[token >> 5]) >> (token & 31) & 1)


def logprobs(logits: Floats, token: int, alternatives: int) -> Logprobs:
    """Under the model's own distribution."""
    peak = logits.max()
    total = float(peak) + math.log(_weights(logits, peak, 1.0).sum())
    top = _largest(logits, alternatives).tolist() if alternatives else []
    top.sort(key=lambda id: -logits[id])
    return Logprobs(float(logits[token]) - total, [(id, float(logits[id]) - total) for id in top])


def _draw(logits: Floats, peak: np.float32, settings: Sampling, draw: float) -> int:
    ids = _largest(logits, settings.top_k) if settings.top_k else None
    weights = _weights(logits if ids is None else logits[ids], peak, settings.temperature)
    if settings.top_p < 1 or settings.min_p:
        kept = _likely(weights, settings.top_p, settings.min_p)
        index = int(kept[_invert_cdf(weights[kept], draw)])
    else:
        index = _invert_cdf(weights, draw)
    return index if ids is None else int(ids[index])


def _weights(logits: Floats, peak: np.float32, temperature: float) -> Floats:
    """Probabilities, scaled so that the largest is 1."""
    weights = logits - peak
    if temperature != 1:
        weights *= np.float32(1 / temperature)
    return np.exp(weights, out=weights)


def _largest(values: Floats, count: int) -> Ids:
    """The places of the `count` largest values, ascending. Ties go to the lower place."""
    if count >= len(values):
        return np.arange(len(values))
    # A sample's cut-off is no higher than the true one, and spares partitioning the whole row.
    sample = values[::32] if len(values) > 64 * count else values
    places = np.flatnonzero(values >= np.partition(sample, -count)[-count])
    values = values[places]
    cutoff = np.partition(values, -count)[-count]
    kept = values > cutoff
    kept[np.flatnonzero(values == cutoff)[: count - np.count_nonzero(kept)]] = True
    return places[kept]


def _likely(weights: Floats, top_p: float, min_p: float) -> Ids:
    """The places that pass top-p and min-p, ascending."""
    if top_p >= 1:
        return np.flatnonzero(weights >= min_p)
    total = float(weights.sum())
    # Sort only a head that holds enough. All that lies under the last floor holds under 1 - top_p.
    last_floor = max(min_p, (1 - top_p) * total / len(weights) / 2)
    for floor in (max(1e-3, last_floor), last_floor):
        places = np.flatnonzero(weights >= floor)
        head = weights[places]
        if head.sum() >= top_p * total:
            break
    running = np.cumsum(np.sort(head)[::-1], dtype=np.float64)
    return places[_largest(head, int(running.searchsorted(top_p * total)) + 1)]


def _invert_cdf(weights: Floats, draw: float) -> int:
    """The first place at which the running sum passes `draw` times the total."""
    start = 0
    if len(weights) > _BLOCK:  # a running sum is slow, so find the block first
        block, draw = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), draw)
        start = block * _BLOCK
    return start + _locate(weights[start : start + _BLOCK], draw)[0]


def _locate(weights: Floats, draw: float) -> tuple[int, float]:
    """The place that `draw` falls in, and how far into it."""
    running = np.cumsum(weights, dtype=np.float64)
    target = min(draw * running[-1], math.nextafter(running[-1], 0))
    place = int(running.searchsorted(target, side="right"))
    return place, (target - (running[place - 1] if place else 0.0)) / float(weights[place])
