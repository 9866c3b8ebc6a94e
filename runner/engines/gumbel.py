"""Gumbel-max sampling: a seeded draw that rounding hardly moves.

Logits change in their last digits with the shape of the batch. With one uniform draw on the
cumulative weights, that would pick another token every few lines. Here each token's weight is
multiplied by noise of its own, and the largest product is taken, so only a near tie can change.
A block of tokens is drawn first and then a token in it, which takes a thousand random numbers
and not 200,000.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK = 512

_AHEAD = 16  # positions drawn at once, since numpy's calls cost more than their arithmetic
_MASK64 = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


class Noise(NamedTuple):
    """The exponential of Gumbel noise, so that it multiplies weights."""

    blocks: NDArray[np.float32]  # for tokens `id // BLOCK`
    offsets: NDArray[np.float32]  # for tokens `id % BLOCK`

    def sample(self, weights: NDArray[np.float32]) -> int:
        """Draw from the whole vocabulary."""
        totals = np.add.reduceat(weights, _steps(len(self.blocks), BLOCK).view(np.intp))
        start = int((totals * self.blocks).argmax()) * BLOCK
        block = weights[start : start + BLOCK]
        return start + int((block * self.offsets[: len(block)]).argmax())

    def sample_among(self, ids: NDArray[np.intp], weights: NDArray[np.float32]) -> int:
        """The same draw, where all other tokens weigh nothing."""
        blocks, offsets = np.divmod(ids, BLOCK)
        block = (np.bincount(blocks, weights, len(self.blocks)) * self.blocks).argmax()
        return int(ids[(weights * self.offsets[offsets] * (blocks == block)).argmax()])


def gumbel_noise(seed: int, position: int, vocabulary: int) -> Noise:
    """The noise for a reply's token number `position`, counted from 0.

    It has no state, so batching, speculation, preemption and failover cannot shift it.
    """
    values = _values(seed, position // _AHEAD, BLOCK + -(-vocabulary // BLOCK))[position % _AHEAD]
    return Noise(values[BLOCK:], values[:BLOCK])


@lru_cache(maxsize=64)
def _values(seed: int, counter: int, count: int) -> NDArray[np.float32]:
    # SplitMix64, for all values at once.
    bits = _steps(_AHEAD * count, _GOLDEN) + np.uint64(_mix(_mix(seed) + counter))
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    uniform = ((bits >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52
    return (-1 / np.log(uniform)).astype(np.float32).reshape(_AHEAD, count)


def _mix(value: int) -> int:
    value = (value + _GOLDEN) & _MASK64
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        value = (value ^ value >> shift) * multiplier & _MASK64
    return value ^ value >> 31


@cache
def _steps(count: int, stride: int) -> NDArray[np.uint64]:
    return np.arange(count, dtype=np.uint64) * np.uint64(stride)
