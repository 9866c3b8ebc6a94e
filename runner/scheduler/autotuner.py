"""Chooses between two ways to compute a step, by timing both on real steps."""

from collections.abc import Hashable
from dataclasses import dataclass, field

_TIMED_STEPS = 3  # each way. The first may pay for the change
_MIN_GAIN = 1.04  # a smaller one is lost in the noise
_TRIAL_STEPS = 64  # timings that are further apart are not of like steps
# A busy moment can mislead a trial, so it is repeated: soon at first, and then ever more rarely.
_FIRST_WAIT, _LONGEST_WAIT = 64, 4096


@dataclass
class _Shape:
    other_wins: bool = False
    wait: int = 0  # steps between trials
    left: int = 0
    seconds: list[float] = field(default_factory=list)  # of the trial; the present way's first
    began: int = 0
    streams: int = 0


class Autotuner:
    """Keeps a verdict for each shape of step: the default way, or the other."""

    def __init__(self) -> None:
        self._shapes: dict[Hashable, _Shape] = {}
        self._timed: _Shape | None = None
        self._steps = 0

    @property
    def trying(self) -> bool:
        """Whether the step that was last chosen for is part of a trial."""
        return self._timed is not None

    def verdict(self, key: Hashable) -> bool:
        return key in self._shapes and self._shapes[key].other_wins

    def choose(self, key: Hashable | None, streams: int = 0) -> bool:
        """Whether to go the other way. Only steps with equal `streams` are timed and compared."""
        self._timed, self._steps = None, self._steps + 1
        if key is None:
            return False
        shape = self._shapes.setdefault(key, _Shape())
        shape.left -= 1
        if shape.left > 0 or not streams:
            return shape.other_wins
        if not shape.seconds or self._steps > shape.began + _TRIAL_STEPS:
            shape.seconds, shape.began, shape.streams = [], self._steps, streams
        if streams != shape.streams:
            return shape.other_wins
        self._timed = shape
        return shape.other_wins == (len(shape.seconds) < _TIMED_STEPS)

    def record(self, seconds: float) -> None:
        if not (shape := self._timed):
            return
        shape.seconds.append(seconds)
        if len(shape.seconds) == 2 * _TIMED_STEPS:
            # Other programs only ever add time, so the shortest counts.
            times = min(shape.seconds[:_TIMED_STEPS]), min(shape.seconds[_TIMED_STEPS:])
            default, other = times[::-1] if shape.other_wins else times
            wins = other * _MIN_GAIN < default
            confirmed = shape.wait and wins == shape.other_wins
            shape.left = shape.wait = (
                min(shape.wait * 8, _LONGEST_WAIT) if confirmed else _FIRST_WAIT
            )
            shape.other_wins, shape.seconds = wins, []
