"""Rounds in which each contender does the same work, one straight after another."""

import sys
from collections.abc import Callable, Mapping
from typing import TypeVar

from runner.cli.bench.workloads import Figures

Contender = TypeVar("Contender")
Rounds = list[dict[str, Figures]]  # each has every contender's figures, by name


def interleave(
    contenders: Mapping[str, Contender], rounds: int, measure: Callable[[Contender, int], Figures]
) -> Rounds:
    """The order turns with each round, so that a drifting machine favours nobody."""
    names, measured = list(contenders), []
    for number in range(rounds):
        first = number % len(names)
        order = names[first:] + names[:first]
        measured.append({name: measure(contenders[name], number) for name in order})
        print(".", end="", file=sys.stderr, flush=True)
    return measured
