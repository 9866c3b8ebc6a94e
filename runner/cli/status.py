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
    name, device = node["name"], node["device"]
    idle = ("", "-", "draining" if node["draining"] else "idle", "", "")
    for engine, *model in list(_models(node)) or [idle]:
        yield (name, engine or node["engine"], device, memory, *model)
        name = device = memory = ""


def _models(node: Any) -> Iterator[tuple[str, str, str, str, str]]:
    for worker in node["workers"]:
        waiting = f" +{worker['waiting']} waiting" if worker["waiting"] else ""
        speed = f"{worker['decode_speed']:.0f}" if worker["decode_speed"] else "-"
        requests = f"{worker['running']} of {worker['slots']}{waiting}"
        yield worker.get("engine"), worker["model"], worker["state"], requests, speed
    for offer in node["offers"] + node["catalog"]:
        if offer["model"] not in node["models"] and offer["state"] != "absent":
            yield offer.get("engine"), offer["model"], _state(offer), "", ""


def _state(offer: Any) -> str:
    """An older node or coordinator tells only the bytes of a pull."""
    state, fraction = offer.get("load_stage") or offer["state"], offer.get("load_fraction")
    if fraction is None and offer["pull_total_bytes"]:
        fraction = offer["pulled_bytes"] / offer["pull_total_bytes"]
    return str(state).replace("_", " ") + ("" if fraction is None else f" {fraction:.0%}")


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
    for warning in cluster.get("warnings", ()):
        yield f"Warning: {warning}"
    coordinator = cluster["coordinator"]
    if coordinator["store"] != "embedded":
        redis = "up" if coordinator["store"] == "redis" else "down"
        yield f"Redis is {redis}. Other coordinators: {', '.join(coordinator['peers']) or 'none'}"
