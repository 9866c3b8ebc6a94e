"""Chooses among ways to compute one step, by timing each on real steps."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Option = TypeVar("Option", bound=Hashable)

_TIMED_STEPS = 3  # for each option, after one that pays for the change
_MIN_GAIN = 1.04  # over the first option. A smaller one is lost in the noise
# A busy moment can mislead a trial, so it is repeated: soon at first, and then ever more rarely.
_FIRST_WAIT, _LONGEST_WAIT = 64, 4096


@dataclass
class _Verdict(Generic[Option]):
    best: Option
    wait: int  # steps between trials
    left: int


@dataclass
class _Trial(Generic[Option]):
    shape: Hashable
    work: Hashable
    options: Sequence[Option]
    seconds: defaultdict[Option, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def option(self) -> Option | None:
        """The one to time next."""
        return next((o for o in self.options if len(self.seconds[o]) <= _TIMED_STEPS), None)


class Autotuner(Generic[Option]):
    """Keeps a verdict for each shape of step. The first option is the default."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, _Verdict[Option]] = {}
        self._trial: _Trial[Option] | None = None

    @property
    def trying(self) -> bool:
        return self._trial is not None

    def best(self, shape: Hashable) -> Option | None:
        verdict = self._verdicts.get(shape)
        return verdict.best if verdict else None

    def choose(self, shape: Hashable, work: Hashable, options: Sequence[Option]) -> Option:
        """`work` is equal for steps that can be compared, and None if no trial may begin."""
        if self._trial and self._trial.work == work and (option := self._trial.option) is not None:
            return option
        self.cancel()
        if verdict := self._verdicts.get(shape):
            verdict.left -= 1
        best = verdict.best if verdict and verdict.best in options else options[0]
        if work is not None and len(options) > 1 and (not verdict or verdict.left <= 0):
            self._trial = _Trial(shape, work, options)
            return options[0]
        return best

    def cancel(self) -> None:
        """Steps that keep changing would otherwise begin one trial after another."""
        if self._trial and (verdict := self._verdicts.get(self._trial.shape)):
            verdict.left = _FIRST_WAIT
        self._trial = None

    def record(self, seconds: float) -> None:
        """The time of the step that was last chosen for."""
        if not (trial := self._trial) or (option := trial.option) is None:
            return
        trial.seconds[option].append(seconds)
        if trial.option is None:
            # Other programs only ever add time, so the shortest counts.
            times = {option: min(seconds) for option, seconds in trial.seconds.items()}
            times[trial.options[0]] /= _MIN_GAIN
            best, before = min(times, key=times.__getitem__), self._verdicts.get(trial.shape)
            confirmed = before and before.best == best
            wait = min(before.wait * 8, _LONGEST_WAIT) if before and confirmed else _FIRST_WAIT
            self._verdicts[trial.shape] = _Verdict(best, wait, wait)
            self._trial = None
