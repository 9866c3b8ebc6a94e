"""What a batch costs on this machine, learnt from the steps as they run."""

import math
from collections import defaultdict

from runner.engines.llamacpp.context import DRAFT_ROWS

# The CPU's fast attention kernel needs this many rows, and works in tiles of that size.
TILE = 64

_FIRST_ROW_SECONDS = 1 / 32
_TILE_DISCOUNT = -0.25
_LEARNING_RATE = 0.15
_LARGEST_SURPRISE = 0.4  # more than this in one step is another program's doing
# Old lessons fade, or a size that once seemed dear would never be tried again.
_FADING_STEPS, _FADING = 50, 0.9
_BANDS = DRAFT_ROWS.bit_length() + 2


class StepCosts:
    """Kernels change with the number of rows, so a straight line is only the first estimate."""

    def __init__(self, overhead: float) -> None:
        self.overhead = overhead  # a step's fixed cost, counted in rows
        self.prefill_row_seconds = _FIRST_ROW_SECONDS
        # Logarithms of the cost over the straight line's, by band of streams and of guesses.
        self._lessons: defaultdict[int, list[float]] = defaultdict(lambda: [0.0] * _BANDS)
        self._last = (0, 0, 0.0)
        self._steps = 0

    def correction(self, streams: int, guesses: int) -> float:
        """The factor on `overhead + streams + guesses`."""
        lesson = self._lessons[streams.bit_length()][_band(guesses)]
        return math.exp(lesson + (_TILE_DISCOUNT if streams == 1 and guesses >= TILE - 1 else 0))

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
