"""Rows as aligned columns."""

from collections.abc import Iterable, Sequence

import click

from coordinator.logs import printable


def print_table(rows: Sequence[Sequence[str]], numbers: int = 0) -> None:
    """The last `numbers` columns are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [str.ljust] * (len(widths) - numbers) + [str.rjust] * numbers
    for row in cells:
        padded = (
            align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)
        )
        click.echo("  ".join(padded).rstrip())


def print_warnings(warnings: Iterable[str]) -> None:
    """On stderr, so that they stay out of a pipe."""
    for warning in warnings:
        click.echo(f"Note: {printable(warning)}", err=True)
