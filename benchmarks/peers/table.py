"""The results as Markdown."""

import math
from collections.abc import Iterable, Sequence

from benchmarks.peers.lines import Line, Score
from benchmarks.peers.pairing import Rounds
from benchmarks.peers.results import Measured, Results
from benchmarks.peers.servers import TUTTI
from runner.cli.bench.quartiles import Quartiles, rounded

_HEADINGS = (
    *("Work", "Tutti", "Peer", "Its figure", "Result (quartiles)"),
    *("CPU ms a token, Tutti / peer", "Rounds", "Target", "Verdict"),
)


def table(lines: Sequence[Line], results: Results) -> str:
    body = (_cells(line, results.rows.get(line.row)) for line in lines)
    return "\n".join(map(_joined, [_HEADINGS, ["---"] * len(_HEADINGS), *body]))


def report(lines: Sequence[Line], results: Results) -> str:
    """The table, the count of targets met, and the conditions of each row."""
    verdicts = [_cells(line, results.rows.get(line.row))[-1] for line in lines if line.has_target]
    met, missed = (sum(v.startswith(word) for v in verdicts) for word in ("met", "missed"))
    count = f"Of {len(verdicts)} targets, {met} met and {missed} missed"
    if unknown := len(verdicts) - met - missed:
        count += f"; {unknown} not measured"
    groups: dict[str, list[str]] = {}
    for name, measured in results.rows.items():
        groups.setdefault(measured.conditions, []).append(name)
    notes = [
        f"Measured {conditions}" + (f" ({', '.join(names)})." if len(groups) > 1 else ".")
        for conditions, names in groups.items()
    ]
    return "\n\n".join([table(lines, results), f"{count}.", *notes]) + "\n"


def median(rounds: Rounds, contender: str, figure: str) -> float:
    return Quartiles.of([each[contender][figure] for each in rounds]).median


def _cells(line: Line, measured: Measured | None) -> list[str]:
    if not measured:
        return [line.title, "", line.peer or "", "", "", "", "", _target(line), "not run"]
    rounds = measured.rounds
    sides = [TUTTI, line.peer] if line.peer else [TUTTI]
    figures = [_with_unit(rounded(median(rounds, side, line.figure)), line.unit) for side in sides]
    cpu = [rounded(median(rounds, side, line.cpu)) for side in sides] if line.cpu else []
    low, middle, high = (_score(line, rounded(value)) for value in line.scores(rounds))
    quartiles = " to ".join(map(rounded, line.scores(rounds)[::2]))
    return [
        *(line.title, figures[0], line.peer or "", "".join(figures[1:])),
        middle if low == high else f"{middle} ({quartiles})",
        *(" / ".join(cpu), str(len(rounds)), _target(line)),
        "smoke run" if measured.smoke else line.verdict(rounds),
    ]


def _target(line: Line) -> str:
    bounds = (("≥", line.at_least), ("≤", line.at_most))
    return "".join(f"{sign} {_score(line, f'{at:g}')}" for sign, at in bounds if math.isfinite(at))


def _score(line: Line, number: str) -> str:
    plus = "+" if line.score is Score.EXCESS and not number.startswith("-") else ""
    return plus + _with_unit(number, "×" if line.is_ratio else line.unit)


def _with_unit(number: str, unit: str) -> str:
    return number + unit if unit in ("×", "%") else f"{number} {unit}"


def _joined(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
