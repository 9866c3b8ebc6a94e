"""Measure Tutti beside its peers, and judge each speed target. See docs/performance.md."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import click

from benchmarks.peers.plot import plot
from benchmarks.peers.results import Measured, Results, conditions, is_busy
from benchmarks.peers.rows import ROWS, named
from benchmarks.peers.setup import Setup
from benchmarks.peers.table import report, table
from benchmarks.peers.targets import LINES
from benchmarks.streaming import allow_many_connections
from runner.engines.machine import usable_cores
from runner.errors import RunnerError
from tests.support.models import ROOT
from tests.support.processes import keep_to_loopback

_PROGRAM = click.Path(exists=True, dir_okay=False, executable=True, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)


def _rows(_: click.Context, __: click.Parameter, text: str | None) -> list[str]:
    groups = [named(wanted.strip()) for wanted in text.split(",")] if text else []
    if not all(groups):
        raise click.BadParameter(f"choose from {', '.join(ROWS)}")
    return list(dict.fromkeys(name for group in groups for name in group))


@click.command(help=__doc__, context_settings={"show_default": True, "max_content_width": 100})
@click.option("--only", metavar="ROW[,ROW]", callback=_rows, help=f"Of {', '.join(ROWS)}.")
@click.option("--large", is_flag=True, help="Add the rows on 1.7B to 20B weights (25 GB of disk).")
@click.option("--rounds", type=click.IntRange(1), help="[default: each row's own]")
@click.option("--threads", type=click.IntRange(1), default=usable_cores(), help="For each server.")
@click.option("--quant", default="Q8_0", help="The GGUF's type.")
@click.option("--seed", default=0, help="Chooses the prompts.")
@click.option("--llama-server", type=_PROGRAM, help="Use this one, and build none.")
@click.option("--llama-flags", default="", metavar="TEXT", help="More flags for llama-server.")
@click.option(
    "--out",
    type=_FOLDER,
    default=ROOT / ".cache" / "bench",
    help="Where results.json, table.md and plot.svg go. Other rows there are kept.",
)
@click.option("--redraw", is_flag=True, help="Measure nothing: draw what --out holds.")
@click.option("--smoke", is_flag=True, help="One round at a tenth of the size, to try the tools.")
@click.option("--isolate/--no-isolate", default=True, help="Keep the servers off the network.")
def main(only: list[str], large: bool, out: Path, redraw: bool, **flags: Any) -> None:
    only = only or [name for name in ROWS if name not in named("large")]
    only += [name for name in named("large") if large and name not in only]
    try:
        results = Results.load(out / "results.json")
        out.mkdir(parents=True, exist_ok=True)
        failed = [] if redraw else _measure(only, results, out / "results.json", flags)
    except (RunnerError, OSError) as error:
        raise click.ClickException(str(error)) from None
    text = report(LINES, results)
    (out / "table.md").write_text(text, encoding="utf-8")
    click.echo(f"\n{text}")
    if plot(LINES, results, out / "plot.svg"):
        click.echo(f"The plot is {out / 'plot.svg'}", err=True)
    if failed:
        raise click.ClickException(f"these rows could not be measured: {', '.join(failed)}")


def _measure(names: list[str], results: Results, path: Path, flags: dict[str, Any]) -> list[str]:
    """Returns the rows that failed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    if is_busy():
        click.echo("This machine is busy, so wall times will be noisy.", err=True)
    program = flags["llama_server"] and flags["llama_server"].absolute()
    extra = tuple(shlex.split(flags["llama_flags"]))
    setup = Setup(flags["threads"], flags["quant"], flags["seed"], flags["smoke"], program, extra)
    ready = [name for name in names if _install(name, setup)]
    if flags["isolate"]:
        _leave_the_network()
    allow_many_connections()
    failed = [name for name in names if name not in ready]
    for name in ready:
        row, began = ROWS[name], time.monotonic()
        click.echo(f"\n{name} ", nl=False, err=True)
        try:
            rounds = row.measure(setup, flags["rounds"] or (1 if setup.smoke else row.rounds))
        except Exception as error:  # the other rows are still worth their minutes
            click.echo(f" failed: {error or repr(error)}", err=True)
            failed.append(name)
            continue
        seconds = time.monotonic() - began
        results.rows[name] = Measured(rounds, conditions(setup), setup.smoke, seconds)
        results.save(path)
        click.echo(f" {seconds:.0f} s", err=True)
        click.echo(table([line for line in LINES if line.row == name], results), err=True)
    return failed


def _install(name: str, setup: Setup) -> bool:
    try:
        for need in ROWS[name].needs:
            getattr(setup, need)
    except RunnerError as error:
        click.echo(f"{name}: {error}", err=True)
        return False
    return True


def _leave_the_network() -> None:
    """Some peers call out even in their offline modes."""
    if keep_to_loopback():
        return
    as_root = ["unshare", "--map-root-user"]  # in a user namespace, which may make a network
    possible = os.geteuid() and shutil.which("unshare")
    if possible and not subprocess.run([*as_root, "--net", "true"], capture_output=True).returncode:
        os.execvp("unshare", [*as_root, sys.executable, "-m", "benchmarks.peers", *sys.argv[1:]])
    raise RunnerError(
        "cannot make a network namespace, which takes Linux and either root or user namespaces: "
        "pass --no-isolate to let the peers reach the network"
    )


if __name__ == "__main__":
    main()
