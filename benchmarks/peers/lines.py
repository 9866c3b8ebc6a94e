"""One line of the table: a figure, how it is set against a peer's, and the target."""

import math
from dataclasses import dataclass
from enum import Enum

from benchmarks.peers.pairing import Rounds
from benchmarks.peers.servers import TUTTI
from runner.cli.bench.quartiles import Quartiles


class Score(Enum):
    RATE = "ours over the peer's"
    COST = "the peer's over ours"
    EXCESS = "ours less the peer's"
    OURS = "ours alone"


@dataclass(frozen=True)
class Line:
    row: str
    title: str
    figure: str
    unit: str
    peer: str | None
    score: Score
    at_least: float = -math.inf
    at_most: float = math.inf
    cpu: str | None = "cpu_ms_per_token"
    allowance: float = 1.0  # an excess is counted over the peer's figure times this

    @property
    def is_ratio(self) -> bool:
        """If so, more than 1 is in Tutti's favour."""
        return self.score in (Score.RATE, Score.COST)

    @property
    def has_target(self) -> bool:
        return math.isfinite(self.at_least) or math.isfinite(self.at_most)

    def scores(self, rounds: Rounds) -> Quartiles:
        """Each round is scored by itself, so that what slows both sides of a pair cancels."""
        pairs = ((each[TUTTI], each[self.peer or TUTTI]) for each in rounds)
        return Quartiles.of([self._score(a[self.figure], b[self.figure]) for a, b in pairs])

    def allows(self, score: float) -> bool:
        return self.at_least <= score <= self.at_most

    def verdict(self, rounds: Rounds) -> str:
        """The median decides. It is close if the target lies between the quartiles."""
        if not self.has_target:
            return ""
        low, median, high = map(self.allows, self.scores(rounds))
        return ("met" if median else "missed") + ("" if low == high else ", close")

    def _score(self, ours: float, theirs: float) -> float:
        match self.score:
            case Score.RATE:
                return ours / theirs
            case Score.COST:
                return theirs / ours
            case Score.EXCESS:
                return ours - self.allowance * theirs
            case Score.OURS:
                return ours
