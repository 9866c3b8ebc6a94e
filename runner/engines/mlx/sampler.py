"""Sampling as in `runner.engines.sampling`, but on the device.

Nothing here waits for a result. Rows with the same truncation share their operations, whatever
their seeds, so a batch costs little more to sample than one row.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from runner.engines.gumbel import BLOCK, Noise, gumbel_noise
from runner.engines.interface import EngineRequest
from runner.engines.penalties import Penalties
from runner.engines.sampling import MIN_TEMPERATURE, NEGLIGIBLE, unpack_mask

NO_TOKEN = -1  # the logits held a NaN, or allowed nothing


class Truncation(NamedTuple):
    """The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0


class Sampler:
    """One request's bias, penalties, mask and seed."""

    def __init__(self, request: EngineRequest, vocabulary: int) -> None:
        self.request, params = request, request.sampling
        self.truncation = Truncation()
        if params.temperature >= MIN_TEMPERATURE and params.top_k != 1:
            top_k = params.top_k if 0 < params.top_k < vocabulary else 0
            self.truncation = Truncation(
                params.temperature, top_k, params.top_p, params.min_p, params.typical_p
            )
        self._bias = None
        if known := {id: b for id, b in params.logit_bias.items() if id < vocabulary}:
            bias = np.zeros(vocabulary, np.float32)
            bias[list(known)] = list(known.values())
            self._bias = mx.array(bias)
        self._penalties = Penalties.of(request)

    def scores(self, logits: mx.array, row: int) -> mx.array | None:
        """The row with bias, penalties and mask applied, or None if there are none."""
        mask = self.request.next.mask
        if self._bias is None and not self._penalties and mask is None:
            return None
        scores = logits[row] if self._bias is None else logits[row] + self._bias
        if self._penalties:
            arrays: Any = self._penalties.update()
            ids, scales, offsets = map(mx.array, arrays)
            repeated = scores[ids]
            penalized = mx.where(repeated > 0, repeated / scales, repeated * scales) - offsets
            scores = mx.put_along_axis(scores, ids, penalized, axis=0)
        if mask is not None:
            allowed: Any = unpack_mask(mask, scores.size)
            scores = mx.where(mx.array(allowed), scores, -mx.inf)
        return scores

    def noise(self, vocabulary: int) -> Noise:
        position = len(self.request.tokens) - self.request.prompt_length
        return gumbel_noise(self.request.sampling.seed, position, vocabulary)


def sample(logits: mx.array, samplers: list[Sampler]) -> tuple[mx.array, dict[int, Exception]]:
    """A token or NO_TOKEN for each row of logits, and the errors of the samplers that raised."""
    groups: defaultdict[Truncation, dict[int, mx.array | None]] = defaultdict(dict)
    errors = {}
    for row, sampler in enumerate(samplers):
        try:
            groups[sampler.truncation] |= {row: sampler.scores(logits, row)}
        except Exception as error:
            errors[row] = error
    tokens = mx.full(len(samplers), NO_TOKEN, mx.int32)
    for truncation, group in filter(lambda item: item[1], groups.items()):
        whole, scores = len(group) == len(samplers), logits
        if not whole or any(own is not None for own in group.values()):
            scores = mx.stack([logits[row] if own is None else own for row, own in group.items()])
        chosen = _choose(scores, truncation, [samplers[row] for row in group])
        if whole:
            return chosen, errors
        tokens[mx.array(list(group))] = chosen
    return tokens, errors


def _choose(scores: mx.array, truncation: Truncation, samplers: list[Sampler]) -> mx.array:
    best = scores.max(-1)
    if truncation.temperature:
        weights = _truncate(mx.exp((scores - best[:, None]) / truncation.temperature), truncation)
        tokens = _gumbel_max(weights, [sampler.noise(scores.shape[-1]) for sampler in samplers])
    else:
        tokens = scores.argmax(-1)
    return mx.where(mx.abs(best) < mx.inf, tokens.astype(mx.int32), NO_TOKEN)


def _gumbel_max(weights: mx.array, noises: list[Noise]) -> mx.array:
    """`Noise.sample`, for each row."""
    blocks, offsets = (mx.array(np.stack(values)) for values in zip(*noises, strict=True))
    if padding := -weights.shape[1] % BLOCK:
        weights = mx.pad(weights, [(0, 0), (0, padding)])
    grid = weights.reshape(len(noises), -1, BLOCK)
    block = (grid.sum(-1) * blocks).argmax(-1)
    return block * BLOCK + (grid[mx.arange(len(noises)), block] * offsets).argmax(-1)


def _truncate(weights: mx.array, truncation: Truncation) -> mx.array:
    """Zero what top-k, typical-p, top-p and min-p drop. The likeliest token weighs 1."""
    _, top_k, top_p, min_p, typical_p = truncation
    if typical_p < 1:
        weights, top_k = _typical(_truncate(weights, Truncation(top_k=top_k)), typical_p), 0
    likeliest = mx.topk(weights, top_k) if top_k else weights
    if top_p < 1:
        # Summed from the small end, or float32 would lose the long tail.
        ranked = mx.sort(likeliest)
        tail = ranked.cumsum(-1)
        count = mx.maximum((tail > (1 - top_p) * tail[:, -1:]).sum(-1, keepdims=True), 1)
        weights = _keep(weights, count, mx.take_along_axis(ranked, ranked.shape[1] - count, -1))
    elif top_k:
        weights = _keep(weights, top_k, likeliest.min(-1, keepdims=True))
    return mx.where(weights >= min_p, weights, 0) if min_p else weights


def _typical(weights: mx.array, mass: float) -> mx.array:
    logarithms = mx.maximum(mx.log(weights), NEGLIGIBLE)
    weights = mx.where(logarithms > NEGLIGIBLE, weights, 0)
    mean = (weights * logarithms).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)
    distances = mx.where(weights > 0, mx.abs(logarithms - mean), mx.inf)
    order = mx.argsort(distances)
    held = mx.take_along_axis(weights, order, -1).cumsum(-1)
    last = mx.take_along_axis(order, (held >= mass * held[:, -1:]).argmax(-1, keepdims=True), -1)
    weights = mx.where(distances <= mx.take_along_axis(distances, last, -1), weights, 0)
    return weights / weights.max(-1, keepdims=True)


def _keep(weights: mx.array, count: mx.array | int, cutoff: mx.array) -> mx.array:
    """Keep `count` weights, down to `cutoff`. Ties, common in half precision, go to lower ids."""
    above, tied = weights > cutoff, weights == cutoff
    kept = tied & (tied.astype(mx.int32).cumsum(-1) <= count - above.sum(-1, keepdims=True))
    return mx.where(above | kept, weights, 0)
