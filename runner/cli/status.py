"""`runner status`: the cluster's nodes, models and queues."""

import json
from collections.abc import Iterator
from typing import Any

import click

from coordinator.flags import option
from coordinator.logs import printable
from runner.cli.client import Client, with_client
from runner.cli.table import print_table

_NODE_HEADINGS = ("NODE", "ENGINE", "DEVICE", "FREE GiB")
_MODEL_HEADINGS = ("MODEL", "STATE", "CONTEXT", "REQUESTS", "TOKENS/S", "UNLOADS")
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
        rows = [row for node in nodes for row in _rows(node, cluster["time"])]
        table = [_NODE_HEADINGS + _MODEL_HEADINGS, *rows]
        print_table(table if any(row[-1] for row in rows) else [row[:-1] for row in table])
    else:
        click.echo("No node has joined. `runner keys` prints the line that adds one.")
    for line in _notes(cluster):
        click.echo(printable(line))


def _rows(node: Any, now: float) -> Iterator[tuple[str, ...]]:
    memory = f"{node['memory_free'] / _GIB:.1f} of {node['memory_total'] / _GIB:.1f}"
    name, device = node["name"], node["device"]
    idle = ("", "-", "draining" if node["draining"] else "idle", "", "", "", "")
    for engine, *model in list(_models(node, now)) or [idle]:
        yield (name, engine or node["engine"], device, memory, *model)
        name = device = memory = ""


def _models(node: Any, now: float) -> Iterator[tuple[str, ...]]:
    expires = {offer["model"]: offer.get("expires") for offer in node["offers"]}
    for worker in node["workers"]:
        waiting = f" +{worker['waiting']} waiting" if worker["waiting"] else ""
        speed = f"{worker['decode_speed']:.0f}" if worker["decode_speed"] else "-"
        requests = f"{worker['running']} of {worker['slots']}{waiting}"
        model, state, context = worker["model"], worker["state"], str(worker["context"])
        expiry = state == "serving" and not worker["running"] and expires.get(model)
        unloads = _time_left(expiry - now) if expiry else ""
        yield worker.get("engine"), model, state, context, requests, speed, unloads
    for offer in node["offers"] + node["catalog"]:
        if offer["model"] not in node["models"] and offer["state"] != "absent":
            yield offer.get("engine"), offer["model"], _state(offer), "", "", "", ""


def _time_left(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"in {seconds / length:.0f} {unit}"
    return f"in {max(seconds, 0):.0f} s"


def _state(offer: Any) -> str:
    """An older node or coordinator tells only the bytes of a pull."""
    state, fraction = offer.get("load_stage") or offer["state"], offer.get("load_fraction")
    if fraction is None and offer["pull_total_bytes"]:
        fraction = offer["pulled_bytes"] / offer["pull_total_bytes"]
    return str(state).replace("_", " ") + ("" if fraction is None else f" {fraction:.0%}")


def _context_notes(nodes: Any) -> Iterator[str]:
    models: dict[str, dict[int, list[str]]] = {}
    for node in nodes:
        for worker in node["workers"]:
            contexts = models.setdefault(worker["model"], {})
            contexts.setdefault(worker["context"], []).append(node["name"])
    for model, contexts in models.items():
        if len(contexts) > 1:
            each = "; ".join(f"{size} on {', '.join(contexts[size])}" for size in sorted(contexts))
            yield f"{model} has different contexts: {each}. A long request can use only the larger."


def _notes(cluster: Any) -> Iterator[str]:
    yield from _context_notes(cluster["nodes"])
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
