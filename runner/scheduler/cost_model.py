"""What a step costs on this machine, learnt from the steps as they run."""

import math
from collections import defaultdict, deque
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import Capabilities, Chunk

Terms = tuple[int, int, int, int]

_PRIOR_WEIGHT = 0.03  # beside an observation's 1: it decides only what the steps leave open
_AGE_DECAY, _MIN_WEIGHT = 0.9, 0.3
# A decoding step's fixed cost, in tokens. It is optimistic, so that each draft length gets tried.
_DECODE_OVERHEAD = 16
_MIN_LEARNING_RATE = 0.15
_MAX_RESIDUAL = 0.4  # more than this, in a known draft length, is another program's doing
# Decay old timings, so that a draft length that was slow once is tried again.
_DECAY_STEPS, _DECAY = 50, 0.95
_FORGOTTEN = 0.5  # observations
_FEW_ROWS = 8  # up to so many, each number has a cost of its own: three can cost more than four


class LinearCost:
    """Seconds = fixed + per token + per cached token + per pair of the two (attention).

    A least-squares fit to the latest few steps of each size.
    """

    def __init__(self, *prior: float) -> None:
        self._prior = np.array(prior)
        self._fitted: list[float] | None = list(prior)
        self.count = 0
        self._steps: defaultdict[tuple[int, int], deque[tuple[float, ...]]]
        self._steps = defaultdict(lambda: deque(maxlen=4))

    def observe(self, terms: Terms, seconds: float) -> None:
        self.count += 1
        size = terms[1].bit_length(), terms[2].bit_length() // 2
        self._steps[size].append((self.count, seconds, *terms))
        self._fitted = None

    def at(self, cached: int) -> tuple[float, float]:
        """A step's fixed seconds and its seconds a token, after so many cached tokens."""
        fixed, per_token, per_cached, per_pair = self._fitted = self._fitted or self._fit()
        return fixed + per_cached * cached, per_token + per_pair * cached

    def _fit(self) -> list[float]:
        steps = np.array([step for steps in self._steps.values() for step in steps])
        weights = np.maximum(_AGE_DECAY ** (self.count - steps[:, 0]), _MIN_WEIGHT)
        # Errors are relative, and the unknowns are factors on the prior's terms.
        shares = steps[:, 2:] * self._prior / steps[:, 1:2]
        scale = 1 / np.median(shares.sum(axis=1))
        factors = np.ones(4)
        for _ in range(3):  # a factor that is far above the prior is held to it less
            prior = _PRIOR_WEIGHT / np.maximum(factors, 1)
            rows = np.vstack([shares * scale * weights[:, None], np.diag(prior)])
            factors = _positive_fit(rows, np.append(weights, prior))
        return [*map(float, factors * scale * self._prior)]


def _positive_fit(rows: NDArray[Any], targets: NDArray[Any]) -> NDArray[Any]:
    """Least squares, leaving out the terms that would be negative."""
    while True:
        factors: NDArray[Any] = np.linalg.solve(rows.T @ rows + 1e-9 * np.eye(4), rows.T @ targets)
        if factors.min() >= 0:
            return factors.clip(min=1e-3)
        rows[:, factors.argmin()] = 0


class CostModel:
    """Prefill and decoding are fitted apart, since they run on different kernels."""

    def __init__(self, capabilities: Capabilities) -> None:
        self._tile = capabilities.tile
        self._max_draft_tokens = capabilities.max_draft_tokens
        # Both begin as a slow machine's. Decoding is bound by the bytes that it reads.
        token, step = 1 / 32, 1 / 40
        prior = token * capabilities.prefill_overhead, token, token / 128, token / 4096
        self.prefill, self._short_prefill = LinearCost(*prior), LinearCost(*prior)
        cached = step * capabilities.token_bytes / capabilities.weight_bytes
        self.decode = LinearCost(step, step / _DECODE_OVERHEAD, cached, 0)

        # Kernels change with the number of tokens: on some CPUs, two cost over twice one. So draft
        # steps get residuals from the line, as [logarithm, observations] by streams and length.
        self._residuals: defaultdict[tuple[int, int], list[float]] = defaultdict(lambda: [0, 0])
        self._baseline: deque[float] = deque(maxlen=3)  # the latest steps without a draft
        self._streams = self._steps = 0

    def terms(self, chunks: list[Chunk], padded: bool) -> Terms:
        sizes = [(len(chunk.tokens), chunk.start) for chunk in chunks]
        if padded:
            sizes = [(max(size[0] for size in sizes), max(size[1] for size in sizes))] * len(sizes)
        tokens = cached = pairs = 0
        for count, start in sizes:
            tokens += count
            cached += start
            pairs += count * (start + count // 2)
        return 1, tokens, cached, pairs

    def record_prefill(self, terms: Terms, seconds: float, padded: bool = False) -> None:
        self._streams = 0  # the contexts change, and so does the baseline
        if terms[1] >= self._tile:
            self.prefill.observe(terms, seconds)
        elif terms[1] >= self._tile // 2 and not padded:
            self._short_prefill.observe(terms, seconds)

    def tile_is_faster(self, tokens: int, cached: int) -> bool:
        """Than a prefill of fewer tokens, which has another kernel. False until both are timed."""
        if not (self.prefill.count and self._short_prefill.count):
            return False
        fixed, per_token = self._short_prefill.at(cached)
        tile_fixed, per_tiled = self.prefill.at(cached)
        return tile_fixed + self._tile * per_tiled < fixed + tokens * per_token

    def record_decode(self, terms: Terms, streams: int, drafted: int, seconds: float) -> None:
        if streams != self._streams:
            self._streams = streams
            self._baseline.clear()
        if terms[1] == streams:
            self._baseline.append(seconds)
            self.decode.observe(terms, seconds)
        elif drafted and self._baseline:
            residual = self._residual(streams, drafted)
            expected = self.baseline * self.draft_cost(streams, drafted)
            error = math.log(seconds / expected)
            if residual[1] >= 1:
                error = max(-_MAX_RESIDUAL, min(error, _MAX_RESIDUAL))
            else:  # capped, so that a busy moment cannot rule out drafts for long
                error = min(
                    error, math.log((2.5 + drafted / 2) / self.draft_cost(streams, drafted))
                )
            residual[0] += error * max(1 / (1 + residual[1]), _MIN_LEARNING_RATE)
            residual[1] = min(residual[1] + 1, 1 / _MIN_LEARNING_RATE)
            self._infer_untried(streams, drafted)
        self._steps += 1
        if self._steps % _DECAY_STEPS == 0:
            for residual in self._residuals.values():
                residual[:] = residual[0] * _DECAY, residual[1] * _DECAY**2

    @property
    def baseline(self) -> float:
        """The seconds of a step without draft tokens, if `has_baseline`."""
        return median(self._baseline)

    def has_baseline(self, streams: int) -> bool:
        """Whether a step with draft tokens would have a step without them to be compared to."""
        return streams == self._streams and bool(self._baseline)

    def draft_cost(self, streams: int, drafted: int) -> float:
        """A step with so many draft tokens, over one without."""
        if not drafted:
            return 1.0
        return max(1.0, _line(streams, drafted) * math.exp(self._residual(streams, drafted)[0]))

    def _infer_untried(self, streams: int, drafted: int) -> None:
        """Trying each small size would be slow where all are dear. This guess is still hopeful."""
        extra = self.draft_cost(streams, drafted) - 1
        for other in range(1, _FEW_ROWS - streams + 1) if streams + drafted <= _FEW_ROWS else ():
            if (residual := self._residual(streams, other))[1] < _FORGOTTEN:
                guess = 1 + extra * min(other / drafted, 1)
                residual[0] = max(residual[0], math.log(guess / _line(streams, other)))

    def _residual(self, streams: int, drafted: int) -> list[float]:
        if streams + drafted <= _FEW_ROWS:
            return self._residuals[streams, -drafted]
        # The longest draft fills a tile, and so has a kernel of its own.
        band = drafted.bit_length() + (drafted == self._max_draft_tokens)
        return self._residuals[streams.bit_length(), band]


def _line(streams: int, drafted: int) -> float:
    return 1 + drafted / (_DECODE_OVERHEAD + streams)
