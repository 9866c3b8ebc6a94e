"""Choosing a token from logits, with the meaning and order given in generation.proto."""

import math
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import Job, Logprobs, Sampling
from runner.engines.race import Race, race

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]
Mask = NDArray[np.int32]

# Below this, a temperature is greedy in all but name, and its inverse could overflow.
COLDEST = 1e-6
# The logarithm of a weight so small that a whole vocabulary of them is lost in rounding.
_NEGLIGIBLE = -30.0


class SamplingError(Exception):
    """No token can be chosen. It ends one job, never its neighbours."""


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
        adjusted = self._adjusted(logits) if self._adjusts else logits
        token = choose(adjusted, job.next.mask, job.sampling, len(job.tokens) - job.prompt_length)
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


def choose(logits: Floats, mask: Mask | None, settings: Sampling, position: int) -> int:
    """Apply mask, temperature, top-k, top-p and min-p, and draw the reply's token `position`."""
    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[best]):
        raise SamplingError("the model's logits are not numbers; its weights may be damaged")
    greedy = settings.temperature < COLDEST or settings.top_k == 1
    if greedy and (mask is None or _allows(mask, best)):
        return best
    vocabulary, ids = len(logits), None
    if mask is not None:
        ids, logits = _masked(logits, mask)
        if not len(logits) or not math.isfinite(logits[best := int(logits.argmax())]):
            raise SamplingError("the grammar allows no token that the model can write here")
        if greedy:
            return best if ids is None else int(ids[best])
    return _draw(ids, logits, logits[best], settings, race(settings.seed, position, vocabulary))


def _draw(ids: Ids | None, logits: Floats, peak: np.float32, settings: Sampling, draw: Race) -> int:
    """`logits` are those of `ids`, or of the whole vocabulary."""
    if ranked := 0 < settings.top_k < len(logits):
        ids, logits = _narrowed(ids, logits, _largest(logits, settings.top_k))
    elif settings.temperature < 1:
        # When cold, few tokens count, and exp takes ten times as long on those that underflow.
        counts = logits >= peak + _NEGLIGIBLE * settings.temperature
        if np.count_nonzero(counts) < len(logits) // 8:
            ids, logits = _narrowed(ids, logits, counts.nonzero()[0])
    weights = _weights(logits, peak, settings.temperature)
    if ranked and ids is not None:
        count = _likely_count(weights, settings.top_p, settings.min_p)
        ids, weights = ids[:count], weights[:count]
    elif settings.top_p < 1 or settings.min_p:
        ids, weights = _narrowed(ids, weights, _likely(weights, settings.top_p, settings.min_p))
    if ids is not None and len(ids) == 1:
        return int(ids[0])
    return draw.winner(weights) if ids is None else draw.winner_among(ids, weights)


def _masked(logits: Floats, mask: Mask) -> tuple[Ids | None, Floats]:
    """The allowed ids and their logits; or, if most are allowed, None and the whole row."""
    # unpackbits leaves its padding unwritten if there is nothing to unpack.
    words = mask if len(mask) else np.zeros(1, np.int32)
    allowed = np.unpackbits(words.view(np.uint8), count=len(logits), bitorder="little").view(bool)
    if np.count_nonzero(allowed) < len(logits) // 2:
        return _narrowed(None, logits, np.flatnonzero(allowed))
    logits = logits.copy()
    logits[np.flatnonzero(~allowed)] = -np.inf
    return None, logits


def _narrowed(ids: Ids | None, values: Floats, places: Ids) -> tuple[Ids, Floats]:
    return places if ids is None else ids[places], values[places]


def _allows(mask: Mask, token: int) -> bool:
    return token >> 5 < len(mask) and bool(int(mask[token >> 5]) >> (token & 31) & 1)


def logprobs(logits: Floats, token: int, alternatives: int) -> Logprobs:
    """Under the model's own distribution."""
    peak = logits.max()
    total = float(peak) + math.log(_weights(logits, peak, 1.0).sum())
    top = _largest(logits, alternatives).tolist() if alternatives else []
    return Logprobs(float(logits[token]) - total, [(id, float(logits[id]) - total) for id in top])


def _weights(logits: Floats, peak: np.float32, temperature: float) -> Floats:
    """Probabilities, scaled so that the largest is 1."""
    weights: Floats = logits - peak
    if temperature != 1:
        weights *= 1 / temperature
    np.exp(weights, out=weights)
    return weights


def _largest(values: Floats, count: int) -> Ids:
    """The places of the `count` largest values, largest first. Ties go to the lower place."""
    # A sample's cut-off is no higher than the true one, and spares sorting the whole row.
    sample = (values[::8] if len(values) > 64 * count else values).copy()
    rank = max(len(sample) - count, 0)
    sample.partition(rank)
    places: Ids = (values >= sample[rank]).nonzero()[0]
    return places.take((-values[places]).argsort(kind="stable")[:count])


def _likely_count(ranked: Floats, top_p: float, min_p: float) -> int:
    """How many pass top-p and min-p, of weights that are in descending order."""
    count = len(ranked)
    if top_p < 1:
        held = ranked.cumsum(dtype=np.float64)
        count = int(held.searchsorted(top_p * held[-1])) + 1
    return min(count, int(np.count_nonzero(ranked >= min_p))) if min_p else count


def _likely(weights: Floats, top_p: float, min_p: float) -> Ids:
    """The places that pass top-p and min-p."""
    if top_p >= 1:
        return (weights >= min_p).nonzero()[0]
    total = float(np.einsum("i->", weights))  # twice as fast as sum
    wanted = top_p * total
    if wanted <= 1:
        return np.array([weights.argmax()])
    # Sort only a head that holds enough. All that lies under the last floor holds under 1 - top_p.
    last_floor = max(min_p, (total - wanted) / len(weights) / 2)
    for floor in (max(1e-3, last_floor), last_floor):
        places = (weights >= floor).nonzero()[0]
        head = weights[places]
        ranked = np.sort(head)[::-1]
        count = int(ranked.cumsum(dtype=np.float64).searchsorted(wanted)) + 1
        if count <= len(head):
            break
    if count < len(head) and ranked[count] < ranked[count - 1]:
        return places.compress(head > ranked[count])
    return places[_largest(head, count)]
