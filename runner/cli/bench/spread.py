"""A former name."""

from runner.cli.bench.quartiles import Quartiles as Spread
from runner.cli.bench.quartiles import rounded

__all__ = ["Spread", "rounded"]
