"""What a batch costs on this machine: timed at load, and then learnt from the steps as they run."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from runner.engines.llamacpp.context import BATCH_ROWS, DRAFT_ROWS

# The CPU's fast attention kernel needs this many rows, and works in tiles of that size.
TILE = 64
_FIRST_ROW_SECONDS = 1 / 32
_TILE_DISCOUNT = -0.25
_TRIALS, _TRIAL_ROWS = 2, (1, 2, 4, 8, 16, 64)
_MOST_OVERHEAD = 16.0
_LEARNING_RATE = 0.15
_LARGEST_SURPRISE = 0.4  # more than this in one step is another program's doing
# Old lessons fade, or a size that once seemed dear would never be tried again.
_FADING_STEPS, _FADING = 50, 0.9
_BANDS = DRAFT_ROWS.bit_length() + 2


def time_steps(seconds_for: Callable[[int], float]) -> dict[int, float]:
    """By rows, a step's cost over one row's. On some CPU kernels two rows cost more than 2."""
    trials = np.array([list(map(seconds_for, _TRIAL_ROWS)) for _ in range(_TRIALS)]).min(axis=0)
    # Capped, so that a busy moment cannot rule out guessing for good.
    costs = np.clip(trials / trials[0], 1, 2 + np.array(_TRIAL_ROWS) / 2)
    return dict(zip(_TRIAL_ROWS, np.maximum.accumulate(costs).tolist(), strict=True))


class StepCosts:
    """Kernels change with the number of rows, so a straight line is only the first estimate."""

    def __init__(self, timed: Mapping[int, float]) -> None:
        rows, costs = np.array(sorted(timed.items())).T
        # A step's fixed cost, counted in rows.
        slope = (costs[-1] - 1) / (rows[-1] - 1)
        self.overhead = float(1 / max(slope, 1 / (1 + _MOST_OVERHEAD)) - 1)
        self.prefill_row_seconds = _FIRST_ROW_SECONDS
        # By rows, the timed cost over the straight line's.
        bends = np.interp(range(BATCH_ROWS + 1), rows, costs / (self.overhead + rows))
        self._bends: list[float] = bends.tolist()
        # Logarithms of the cost over the timed one, by band of streams and of guesses.
        self._lessons: defaultdict[int, list[float]] = defaultdict(lambda: [0.0] * _BANDS)
        self._last = (0, 0, 0.0)
        self._steps = 0

    def correction(self, streams: int, guesses: int) -> float:
        """The factor on `overhead + streams + guesses`."""
        lesson = self._lessons[streams.bit_length()][_band(guesses)]
        discount = _TILE_DISCOUNT if streams == 1 and guesses >= TILE - 1 else 0
        return math.exp(lesson + discount) * self._bends[streams + guesses] / self._bends[streams]

    def record_prefill(self, rows: int, seconds: float) -> None:
        if rows >= TILE:
            self.prefill_row_seconds = math.sqrt(self.prefill_row_seconds * seconds / rows)

    def record_decoding(self, streams: int, guesses: int, seconds: float) -> None:
        """Only successive steps are compared, as the context's length and the load both drift."""
        last_streams, last_guesses, last_seconds = self._last
        self._last = (streams, guesses, seconds)
        lessons = self._lessons[streams.bit_length()]
        self._steps += 1
        if self._steps % _FADING_STEPS == 0:
            lessons[:] = [lesson * _FADING for lesson in lessons]
        if streams != last_streams or _band(guesses) == _band(last_guesses):
            return
        expected = self._cost(streams, guesses) / self._cost(streams, last_guesses)
        surprise = math.log(seconds / last_seconds / expected)
        step = _LEARNING_RATE * max(-_LARGEST_SURPRISE, min(surprise, _LARGEST_SURPRISE))
        lessons[_band(guesses)] += step
        lessons[_band(last_guesses)] -= step
        lessons[0] = 0.0  # a step without guesses is the yardstick

    def _cost(self, streams: int, guesses: int) -> float:
        return (self.overhead + streams + guesses) * self.correction(streams, guesses)


def _band(guesses: int) -> int:
    return guesses.bit_length() + (guesses == DRAFT_ROWS)
