"""`runner status`: the cluster's nodes, models and queues."""

import json
from collections.abc import Iterator
from typing import Any

import click

from coordinator.flags import option
from coordinator.logs import printable
from runner.cli.client import Client, with_client
from runner.cli.table import print_table

_HEADINGS = ("NODE", "ENGINE", "DEVICE", "FREE GiB", "MODEL", "STATE", "REQUESTS", "TOKENS/S")
_GIB = 1 << 30


@click.command()
@option("--json", "as_json", is_flag=True, help="Print /api/cluster as it stands.")
@with_client
def status(client: Client, as_json: bool) -> None:
    """Show the nodes, what they serve, and any that were refused."""
    cluster = client.get("/api/cluster")
    if as_json:
        click.echo(json.dumps(cluster, indent=2))
        return
    if nodes := cluster["nodes"]:
        print_table([_HEADINGS, *(row for node in nodes for row in _rows(node))])
    else:
        click.echo("No node has joined. `runner keys` prints the line that adds one.")
    for line in _notes(cluster):
        click.echo(printable(line))


def _rows(node: Any) -> Iterator[tuple[str, ...]]:
    memory = f"{node['memory_free'] / _GIB:.1f} of {node['memory_total'] / _GIB:.1f}"
    lead = (node["name"], node["engine"], node["device"], memory)
    for model in list(_models(node)) or [("-", "draining" if node["draining"] else "idle", "", "")]:
        yield (*lead, *model)
        lead = ("", "", "", "")


def _models(node: Any) -> Iterator[tuple[str, str, str, str]]:
    for worker in node["workers"]:
        waiting = f" +{worker['waiting']} waiting" if worker["waiting"] else ""
        speed = f"{worker['decode_speed']:.0f}" if worker["decode_speed"] else "-"
        requests = f"{worker['running']} of {worker['slots']}{waiting}"
        yield worker["model"], worker["state"], requests, speed
    for offer in node["offers"] + node["catalog"]:
        state = offer["state"].replace("_", " ")
        if offer["pull_total_bytes"] and state == "pulling":
            state += f" {offer['pulled_bytes'] / offer['pull_total_bytes']:.0%}"
        if offer["model"] not in node["models"] and state != "absent":
            yield offer["model"], state, "", ""


def _notes(cluster: Any) -> Iterator[str]:
    for model, count in cluster["queued"].items():
        if count:
            yield f"Queued for {model}: {count}"
    for node in cluster["nodes"]:
        for offer in node["offers"] + node["catalog"]:
            if offer["error"]:
                yield f"{offer['model']} on {node['name']}: {offer['error']}"
    for refusal in cluster["refusals"]:
        yield f"Refused {refusal['node'] or 'a node'} at {refusal['address']}: {refusal['reason']}"
    coordinator = cluster["coordinator"]
    if coordinator["store"] != "embedded":
        redis = "up" if coordinator["store"] == "redis" else "down"
        yield f"Redis is {redis}. Other coordinators: {', '.join(coordinator['peers']) or 'none'}"
