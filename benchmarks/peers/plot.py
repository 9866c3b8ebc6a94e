"""Each ratio to a peer, with its quartiles and its target."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.peers.lines import Line, Score
from benchmarks.peers.pairing import Rounds
from benchmarks.peers.results import Results

_COLOURS = {"target met": "#0072b2", "target missed": "#d55e00", "no target": "#8a8a8a"}


def plot(lines: Sequence[Line], results: Results, path: Path) -> bool:
    """Returns whether there was anything to draw."""
    drawn = [line for line in lines if line.is_ratio and line.row in results.rows]
    if not drawn:
        return False
    figure = Figure(figsize=(10, 1.5 + 0.3 * len(drawn)), layout="constrained")
    axes = figure.add_subplot()
    for place, line in enumerate(drawn):
        measured = results.rows[line.row]
        _draw(axes, place, line, measured.rounds, judged=line.has_target and not measured.smoke)
    axes.set_yticks(range(len(drawn)), [f"{line.title}  ·  {line.peer}" for line in drawn])
    axes.set_ylim(len(drawn) - 0.4, -0.6)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlim(min(0.45, axes.get_xlim()[0]), max(2.2, axes.get_xlim()[1] * 1.3))
    axes.set_xlabel("Tutti against the peer: right of 1× is better. Median and quartiles.")
    axes.axvline(1, color="#444444", linewidth=0.8, zorder=0)
    axes.grid(color="#ececec")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(handles=_legend(), loc="outside upper right", ncols=5, frameon=False)
    with rc_context({"svg.hashsalt": "tutti"}):  # so that equal results give equal files
        figure.savefig(path, metadata={"Date": None})
    return True


def _draw(axes: Axes, place: int, line: Line, rounds: Rounds, judged: bool) -> None:
    low, median, high = line.scores(rounds)
    outcome = "target met" if line.allows(median) else "target missed"
    colour = _COLOURS[outcome if judged else "no target"]
    axes.plot([low, high], [place, place], color=colour, linewidth=3)
    axes.plot(median, place, "o", color=colour, zorder=3)
    axes.annotate(
        f"{median:.2f}×", (1.01, place), xycoords=("axes fraction", "data"), va="center", c=colour
    )
    if judged:
        axes.plot(line.at_least, place, "|", color="black", markersize=14, markeredgewidth=2)
    if line.cpu:
        cpu = replace(line, figure=line.cpu, score=Score.COST).scores(rounds)
        axes.plot(cpu.median, place, "D", color=colour, fillstyle="none", markersize=8)


def _legend() -> list[Line2D]:
    return [
        *(
            Line2D([], [], marker="o", color=colour, label=name)
            for name, colour in _COLOURS.items()
        ),
        Line2D([], [], marker="|", ls="", color="black", markersize=14, mew=2, label="target"),
        Line2D([], [], marker="D", ls="", color="black", fillstyle="none", label="by CPU time"),
    ]
