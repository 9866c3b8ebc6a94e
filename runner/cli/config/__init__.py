"""`runner config`: the settings that point a client at this cluster."""

import click

from coordinator.flags import option
from coordinator.logs import printable
from runner.cli.client import Client, with_client
from runner.cli.config.formats import FORMATS
from runner.cli.config.target import find_target


@click.command()
@click.argument("name", type=click.Choice(list(FORMATS)))
@option("--model", help="The model to use.  [default: the first loaded one that calls tools]")
@with_client
def config(client: Client, name: str, model: str | None) -> None:
    """Print a client's settings. Advice goes to stderr, so the output can be saved as it is."""
    flags = click.get_current_context().params
    target = find_target(client, model, flags["key"], flags["home"])
    settings = FORMATS[name](target)
    click.echo(settings.text)
    for line in (*target.warnings, *settings.advice):
        click.secho(printable(line), err=True, dim=True)
