"""Choosing a token from logits, with the meaning and order given in generation.proto."""

import math

import numpy as np
from numpy.typing import NDArray

from runner.engines.gumbel import Noise, gumbel_noise
from runner.engines.interface import EngineRequest, Logprobs, SamplingParams
from runner.engines.penalties import Penalties

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]
Mask = NDArray[np.int32]

# Below this, a temperature is greedy in all but name, and its inverse could overflow.
MIN_TEMPERATURE = 1e-6
# The logarithm of a weight so small that a whole vocabulary of them is lost in rounding.
NEGLIGIBLE = -30.0
_FOLDS = 64


class SamplingError(Exception):
    """No token can be chosen. It ends one request, never its neighbours."""


class Sampler:
    """Chooses one request's tokens."""

    def __init__(self, request: EngineRequest) -> None:
        self._request = request
        params = request.sampling
        self._bias_ids = np.fromiter(params.logit_bias, np.intp)
        self._biases = np.fromiter(params.logit_bias.values(), np.float32)
        self._penalties = Penalties.of(request)
        self._adjusts = bool(params.logit_bias or self._penalties)

    def sample(self, logits: Floats) -> tuple[int, Logprobs | None]:
        """Choose what follows the request's tokens, under its mask. `logits` is left as it is."""
        request = self._request
        adjusted = self._adjusted(logits) if self._adjusts else logits
        token = choose(
            adjusted,
            request.next.mask,
            request.sampling,
            len(request.tokens) - request.prompt_length,
        )
        if request.top_logprobs is None:
            return token, None
        return token, logprobs(logits, token, request.top_logprobs)

    def _adjusted(self, logits: Floats) -> Floats:
        logits = logits.copy()
        known = self._bias_ids < len(logits)
        logits[self._bias_ids[known]] += self._biases[known]
        if self._penalties:
            ids, scales, offsets = self._penalties.update()
            repeated = logits[ids]
            logits[ids] = np.where(repeated > 0, repeated / scales, repeated * scales) - offsets
        return logits


def choose(logits: Floats, mask: Mask | None, params: SamplingParams, position: int) -> int:
    """Apply mask, temperature and truncation, and draw the reply's token number `position`."""
    best = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[best]):
        raise SamplingError("the model's logits are not numbers; its weights may be damaged")
    greedy = params.temperature < MIN_TEMPERATURE or params.top_k == 1
    if greedy and (mask is None or _allows(mask, best)):
        return best
    vocabulary, ids = len(logits), None
    if mask is not None:
        ids, logits = _masked(logits, mask)
        if not len(logits) or not math.isfinite(logits[best := int(logits.argmax())]):
            raise SamplingError("the grammar allows no token that the model can write here")
        if greedy:
            return best if ids is None else int(ids[best])
    return _draw(ids, logits, logits[best], params, gumbel_noise(params.seed, position, vocabulary))


def _draw(
    ids: Ids | None, logits: Floats, peak: np.float32, params: SamplingParams, noise: Noise
) -> int:
    """`logits` are those of `ids`, or of the whole vocabulary."""
    if ranked := 0 < params.top_k < len(logits):
        ids, logits = _narrowed(ids, logits, _largest(logits, params.top_k))
    elif params.temperature < 1:
        # Few tokens count, and exp takes ten times as long on those that underflow.
        counts = logits >= peak + NEGLIGIBLE * params.temperature
        if np.count_nonzero(counts) < len(logits) // 8:
            ids, logits = _narrowed(ids, logits, counts.nonzero()[0])
    weights = _weights(logits, peak, params.temperature)
    if params.typical_p < 1:
        ids, weights = _narrowed(ids, weights, _typical(weights, params.typical_p))
        weights /= weights.max()
    if ranked and ids is not None:
        count = _likely_count(weights, params.top_p, params.min_p)
        ids, weights = ids[:count], weights[:count]
    elif params.top_p < 1 or params.min_p:
        ids, weights = _narrowed(ids, weights, _likely(weights, params.top_p, params.min_p))
    if ids is not None and len(ids) == 1:
        return int(ids[0])
    return noise.sample(weights) if ids is None else noise.sample_among(ids, weights)


def unpack_mask(mask: Mask, vocabulary: int) -> NDArray[np.bool_]:
    # unpackbits leaves its padding unwritten if there is nothing to unpack.
    words = mask if len(mask) else np.zeros(1, np.int32)
    return np.unpackbits(words.view(np.uint8), count=vocabulary, bitorder="little").view(bool)


def _masked(logits: Floats, mask: Mask) -> tuple[Ids | None, Floats]:
    """The allowed ids and their logits; or, if most are allowed, None and the whole row."""
    allowed = unpack_mask(mask, len(logits))
    if np.count_nonzero(allowed) < len(logits) // 2:
        return _narrowed(None, logits, np.flatnonzero(allowed))
    logits = logits.copy()
    logits[np.flatnonzero(~allowed)] = -np.inf
    return None, logits


def _narrowed(ids: Ids | None, values: Floats, indexes: Ids) -> tuple[Ids, Floats]:
    return indexes if ids is None else ids[indexes], values[indexes]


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
    """The indexes of the `count` largest values, largest first. Ties go to the lower index."""
    indexes: Ids
    if (columns := len(values) // _FOLDS) > count:
        # One pass finds each column's maximum, and only the best columns can hold the largest.
        peaks = values[: _FOLDS * columns].reshape(_FOLDS, columns).max(axis=0)
        floor = np.partition(peaks, -count)[-count]
        best = columns * np.arange(_FOLDS)[:, None] + (peaks >= floor).nonzero()[0]
        indexes = np.concatenate([best.ravel(), np.arange(_FOLDS * columns, len(values))])
        indexes = indexes[values[indexes] >= floor]
    else:
        rank = max(len(values) - count, 0)
        indexes = (values >= np.partition(values, rank)[rank]).nonzero()[0]
    ranked: Ids = indexes[(-values[indexes]).argsort(kind="stable")[:count]]
    return ranked


def _typical(weights: Floats, mass: float) -> Ids:
    """The indexes whose log probability is nearest to the mean, until they hold `mass`."""
    indexes, weights = _narrowed(None, weights, (weights > math.exp(NEGLIGIBLE)).nonzero()[0])
    logarithms = np.log(weights)
    distances = np.abs(logarithms - (weights * logarithms).sum() / weights.sum())
    order = distances.argsort()
    held = weights[order].cumsum(dtype=np.float64)
    return indexes.compress(distances <= distances[order[held.searchsorted(mass * held[-1])]])


def _likely_count(ranked: Floats, top_p: float, min_p: float) -> int:
    """How many pass top-p and min-p, of weights that are in descending order."""
    count = len(ranked)
    if top_p < 1:
        held = ranked.cumsum(dtype=np.float64)
        count = int(held.searchsorted(top_p * held[-1])) + 1
    return min(count, int(np.count_nonzero(ranked >= min_p))) if min_p else count


def _likely(weights: Floats, top_p: float, min_p: float) -> Ids:
    """The indexes that pass top-p and min-p."""
    if top_p >= 1:
        return (weights >= min_p).nonzero()[0]
    total = float(np.einsum("i->", weights))  # twice as fast as sum
    wanted = top_p * total
    if wanted <= 1:
        return np.array([weights.argmax()])
    # Sort only a head that holds enough. All that lies under the last floor holds under 1 - top_p.
    last_floor = max(min_p, (total - wanted) / len(weights) / 2)
    for floor in (max(1e-3, last_floor), last_floor):
        indexes = (weights >= floor).nonzero()[0]
        head = weights[indexes]
        ranked = np.sort(head)[::-1]
        count = int(ranked.cumsum(dtype=np.float64).searchsorted(wanted)) + 1
        if count <= len(head):
            break
    if count < len(head) and ranked[count] < ranked[count - 1]:
        return indexes.compress(head > ranked[count])
    return indexes[_largest(head, count)]
