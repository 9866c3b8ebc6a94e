"""`runner load` and `unload`: the models of a running cluster."""

from typing import Any
from urllib.parse import quote

import click

from coordinator.flags import option
from coordinator.logs import printable
from runner.cli.client import Client, with_client
from runner.errors import RunnerError


@click.command()
@click.argument("model")
@option("--node", help="Load it there.  [default: the node with the most room]")
@with_client
def load(client: Client, model: str, node: str | None) -> None:
    """Load MODEL, and say what was unloaded to make room. Returns once it serves."""
    found = _offers(client, model, node)
    chosen, offer = max(found, key=lambda each: _suitability(*each))
    name, model = chosen["name"], offer["model"]
    command_node(client, name, "load", {"model": model})
    after = [m for each in _nodes(client) if each["name"] == name for m in each["models"]]
    for other in chosen["models"]:
        if other not in after and other != model:
            click.echo(printable(f"Unloaded {other} to make room."))
    click.echo(printable(f"{model} is loaded on {name}."))


@click.command()
@click.argument("model")
@option("--node", help="Unload it only there.  [default: on every node]")
@with_client
def unload(client: Client, model: str, node: str | None) -> None:
    """Free MODEL's memory, once its replies have moved or ended. A request loads it again."""
    found = _offers(client, model, node)
    model = found[0][1]["model"]
    names = [each["name"] for each, offer in found if offer["state"] not in ("on_disk", "absent")]
    for name in names:
        command_node(client, name, "unload", {"model": model})
        click.echo(printable(f"Unloaded {model} on {name}."))
    if not names:
        click.echo(printable(f"{model} was not loaded."))


def command_node(client: Client, node: str, verb: str, body: dict[str, str]) -> None:
    client.request("POST", f"/api/nodes/{quote(node, safe='')}/{verb}", body)


def _nodes(client: Client) -> list[Any]:
    return list(client.get("/api/cluster")["nodes"])


def _offers(client: Client, model: str, only: str | None) -> list[tuple[Any, Any]]:
    """Each node that has the model's weights, with its offer. An exact name wins."""
    nodes = _nodes(client)
    if only and only not in (names := [node["name"] for node in nodes]):
        raise RunnerError(f"no node is named {only!r}; joined nodes: {', '.join(names) or 'none'}")
    nodes = [node for node in nodes if not only or node["name"] == only]
    offers = [(node, offer) for node in nodes for offer in node["offers"]]
    known = sorted({offer["model"] for _, offer in offers})
    name = model if model in known else next((n for n in known if _is_named(n, model)), None)
    if name:
        return [(node, offer) for node, offer in offers if offer["model"] == name]
    where = only or "any node"
    if any(_is_named(offer["model"], model) for node in nodes for offer in node["catalog"]):
        raise RunnerError(f"{model} is not on the disk of {where}: run `runner pull {model}` there")
    raise RunnerError(f"{model!r} is no model of {where}; on disk: {', '.join(known) or 'none'}")


def _is_named(name: str, typed: str) -> bool:
    return typed.strip().casefold() in (name.casefold(), f"{name.casefold()}:latest")


def _suitability(node: Any, offer: Any) -> tuple[bool | int, ...]:
    loaded = offer["state"] in ("loaded", "loading")
    has_room = offer["fits"] and not offer.get("displaces")
    usable = not node["draining"], loaded, offer["fits"], not offer["error"]
    return *usable, has_room, node["memory_free"]
