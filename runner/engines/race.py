"""A seeded draw that rounding hardly moves.

Logits change in their last digits with the shape of the batch. Laid end to end, the weights of a
large vocabulary shift by more than a rare token's width, so one uniform draw would pick another
token every few lines. In a race, each entrant has its own random distance, and its weight is
its speed: the odds of winning are the weights, and only a dead heat can turn. Blocks of tokens
race first, and then the winner's tokens, which takes a thousand random numbers and not 200,000.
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


class Race(NamedTuple):
    """The inverse of each distance. The largest product of one of these and a weight wins."""

    blocks: NDArray[np.float32]  # for tokens `id // BLOCK`
    places: NDArray[np.float32]  # for tokens `id % BLOCK`

    def winner(self, weights: NDArray[np.float32]) -> int:
        """Draw from the whole vocabulary."""
        totals = np.add.reduceat(weights, _steps(len(self.blocks), BLOCK).view(np.intp))
        start = int((totals * self.blocks).argmax()) * BLOCK
        finalists = weights[start : start + BLOCK]
        return start + int((finalists * self.places[: len(finalists)]).argmax())

    def winner_among(self, ids: NDArray[np.intp], weights: NDArray[np.float32]) -> int:
        """The same draw, where all other tokens weigh nothing."""
        blocks, places = np.divmod(ids, BLOCK)
        block = (np.bincount(blocks, weights, len(self.blocks)) * self.blocks).argmax()
        return int(ids[(weights * self.places[places] * (blocks == block)).argmax()])


def race(seed: int, position: int, vocabulary: int) -> Race:
    """The race for a reply's token number `position`, counted from 0.

    It has no state, so batching, speculation, preemption and failover cannot shift it.
    """
    leads = _leads(seed, position // _AHEAD, BLOCK + -(-vocabulary // BLOCK))[position % _AHEAD]
    return Race(leads[BLOCK:], leads[:BLOCK])


@lru_cache(maxsize=64)
def _leads(seed: int, stretch: int, entrants: int) -> NDArray[np.float32]:
    # SplitMix64, for all entrants at once.
    bits = _steps(_AHEAD * entrants, _GOLDEN) + np.uint64(_mix(_mix(seed) + stretch))
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    uniform = ((bits >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52
    return (-1 / np.log(uniform)).astype(np.float32).reshape(_AHEAD, entrants)


def _mix(value: int) -> int:
    value = (value + _GOLDEN) & _MASK64
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        value = (value ^ value >> shift) * multiplier & _MASK64
    return value ^ value >> 31


@cache
def _steps(count: int, stride: int) -> NDArray[np.uint64]:
    return np.arange(count, dtype=np.uint64) * np.uint64(stride)
