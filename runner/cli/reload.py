"""`runner reload`: apply changed settings and cards to a running cluster."""

from collections.abc import Iterator
from typing import Any

import click

from coordinator.logs import printable
from runner.cli.client import Client, with_client
from runner.errors import RunnerError


@click.command()
@with_client
def reload(client: Client) -> None:
    """Apply changed cards, aliases and keys, and say what needs a restart.

    The coordinator and each node read their own settings file and cards again. A model whose card
    has changed is loaded again, once its running replies have finished.
    """
    report = client.request("POST", "/api/reload", {})
    nodes = [(node["name"], node) for node in report["nodes"]]
    for name, outcome in [("coordinator", report["coordinator"]), *nodes]:
        for line in list(_lines(outcome)) or ["nothing has changed"]:
            click.echo(printable(f"{name}: {line}"))
    if failed := [name for name, node in nodes if node["error"]]:
        raise RunnerError(f"{', '.join(failed)} could not reload: mend that, and reload again")


def _lines(outcome: dict[str, Any]) -> Iterator[str]:
    yield from outcome["applied"]
    for key, words in [
        ("needs_restart", "needs a restart for"),
        ("overridden", "a flag or a variable overrides the file's"),
    ]:
        if outcome[key]:
            yield f"{words} {', '.join(outcome[key])}"
    yield from filter(None, [outcome["warning"], outcome["error"]])
