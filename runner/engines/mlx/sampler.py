"""The shared sampling rules, as a graph for the device, so that no step waits for the host."""

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import Job
from runner.engines.sampling import _COLDEST, uniform

NO_TOKEN = -1  # the logits held a NaN, or allowed nothing


class Sampler:
    def __init__(self, job: Job, vocabulary: int) -> None:
        self._settings = settings = job.sampling
        self._prompt_length = job.prompt_length
        self._bias = None
        if known := {id: b for id, b in settings.logit_bias.items() if id < vocabulary}:
            bias = np.zeros(vocabulary, np.float32)
            bias[list(known)] = list(known.values())
            self._bias = mx.array(bias)
        self.penalizes = bool(
            settings.repetition_penalty != 1
            or settings.presence_penalty
            or settings.frequency_penalty
        )
        if self.penalizes:
            prompt = np.bincount(job.tokens[: job.prompt_length], minlength=vocabulary)
            self._in_prompt = mx.array(prompt > 0)
            self._counts = mx.zeros(vocabulary)

    def count(self, tokens: mx.array) -> None:
        """Note more tokens of the reply, which need not have been computed yet."""
        self._counts = self._counts.at[tokens].add(1)

    def draw(self, logits: mx.array, position: int, mask: NDArray[np.int32] | None) -> mx.array:
        """The token at `position` of the sequence, or NO_TOKEN."""
        scores = logits if self._bias is None else logits + self._bias
        if self.penalizes:
            scores = self._penalize(scores)
        if mask is not None:
            bits = np.unpackbits(mask.view(np.uint8), count=scores.size, bitorder="little")
            scores = mx.where(mx.array(bits.view(np.bool_)), scores, -mx.inf)
        best = scores.max()
        if self._settings.temperature < _COLDEST:
            token = scores.argmax()
        else:
            weights = self._truncate(mx.exp((scores - best) / self._settings.temperature))
            token = _pick(weights, uniform(self._settings.seed, position - self._prompt_length))
        return mx.where(mx.isfinite(best), token.astype(mx.int32), NO_TOKEN)

    def _penalize(self, scores: mx.array) -> mx.array:
        settings, in_reply = self._settings, self._counts > 0
        if (penalty := settings.repetition_penalty) != 1:
            scaled = mx.where(scores > 0, scores / penalty, scores * penalty)
            scores = mx.where(self._in_prompt | in_reply, scaled, scores)
        presence = in_reply * settings.presence_penalty
        return scores - (presence + self._counts * settings.frequency_penalty)

    def _truncate(self, weights: mx.array) -> mx.array:
        """Zero what top-k, top-p and min-p drop. The likeliest token weighs 1."""
        settings = self._settings
        count = min(settings.top_k or weights.size, weights.size)
        likeliest = mx.topk(weights, count) if count < weights.size else weights
        if settings.top_p < 1:
            ranked = mx.sort(likeliest)[::-1]
            held = ranked.cumsum()
            last = (held >= settings.top_p * held[-1]).argmax()
            weights = _keep(weights, last.astype(mx.int32) + 1, ranked[last])
        elif count < weights.size:
            weights = _keep(weights, count, likeliest.min())
        return mx.where(weights >= settings.min_p, weights, 0) if settings.min_p else weights


def _keep(weights: mx.array, count: mx.array | int, cutoff: mx.array) -> mx.array:
    """Keep `count` weights, down to `cutoff`. Ties, common in half precision, go to lower ids."""
    above, tied = weights > cutoff, weights == cutoff
    lucky = tied & (tied.astype(mx.int32).cumsum() <= count - above.sum())
    return mx.where(above | lucky, weights, 0)


def _pick(weights: mx.array, draw: float) -> mx.array:
    # A GPU's running sum is not monotonic to the last bit, so dropped tokens are ruled out by name.
    held = mx.where(weights > 0, weights.cumsum(), -1)
    return (held >= draw * held.max()).argmax()
