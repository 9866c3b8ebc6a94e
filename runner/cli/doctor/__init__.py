"""`runner doctor`: checks this machine, the cluster and each worker, and says what to fix."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from coordinator.flags import option
from coordinator.logs import printable
from runner.cli.catalog import engine_option
from runner.cli.client import Client, with_client
from runner.cli.doctor.checks import Finding, check_cluster, check_install
from runner.cli.doctor.workers import check_workers
from runner.errors import RunnerError

_COLOURS = {"ok": "green", "warn": "yellow", "FAIL": "red"}


@click.command()
@engine_option
@option("--model", help="Try only this model, loading it if need be.  [default: all loaded]")
@option("--node", help="Try only this node's workers.")
@with_client
def doctor(client: Client, engine: str, model: str | None, node: str | None) -> None:
    """Check the install and the device, then run a tool loop through each API on each worker."""
    context = click.get_current_context()
    if context.get_parameter_source("model") is click.core.ParameterSource.ENVIRONMENT:
        model = None  # on a node, TUTTI_MODEL is the source to serve, not a served name
    counts: Counter[str] = Counter()
    for finding in _findings(client, engine, context.params["home"], model, node):
        counts[finding.level] += 1
        level = click.style(finding.level.ljust(4), fg=_COLOURS[finding.level])
        click.echo(f"{level}  {printable(f'{finding.subject}: {finding.text}')}")
    click.echo(f"\n{counts['ok']} ok, {counts['warn']} to look at, {counts['FAIL']} to fix.")
    if counts["FAIL"]:
        raise click.exceptions.Exit(1)


def _findings(
    client: Client, engine: str, home: Path, model: str | None, node: str | None
) -> Iterator[Finding]:
    yield from check_install(engine, home)
    try:
        cluster = client.get("/api/cluster")
        yield from check_cluster(client.url, cluster)
        yield from check_workers(client, cluster, model, node)
    except RunnerError as error:
        yield Finding("FAIL", "coordinator", str(error))
