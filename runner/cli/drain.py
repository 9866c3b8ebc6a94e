"""`runner drain`: empty a node before maintenance."""

import time

import click

from coordinator.flags import option
from runner.cli.client import Client, with_client
from runner.cli.manage import command_node


@click.command()
@click.argument("node")
@option("--undo", is_flag=True, help="Let the node take requests again.")
@with_client
def drain(client: Client, node: str, undo: bool) -> None:
    """Move NODE's replies to other nodes and send it no more. Returns once it is idle."""
    command_node(client, node, "resume" if undo else "drain", {})
    if undo:
        click.echo(f"{node} takes requests again.")
        return
    while any(
        entry["name"] == node and entry["running"] + entry["waiting"] + entry.get("exports", 0)
        for entry in client.get("/api/cluster")["nodes"]
    ):
        time.sleep(0.2)
    click.echo(f"{node} is drained, and can be stopped.")
