"""The median of some rounds, with their quartiles."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Quartiles(NamedTuple):
    low: float
    median: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Quartiles":
        if len(values) == 1:
            return cls(values[0], values[0], values[0])
        return cls(*statistics.quantiles(values, method="inclusive"))

    def __str__(self) -> str:
        low, median, high = map(rounded, self)
        return median if low == high else f"{median} ({low} to {high})"


def rounded(value: float) -> str:
    """Three significant digits, or all that stand before the point."""
    places = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(0, min(places, 3))}f}"
