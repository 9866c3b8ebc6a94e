"""An operator's orders to a node. Each returns once its effect shows, or raises ApiError."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from coordinator.cluster.node import Node
from coordinator.cluster.registry import Registry
from coordinator.errors import ApiError
from tutti_proto.cluster_pb2 import NodeCommand

log = logging.getLogger(__name__)

# A node answers on its own stream, a moment before or after its workers do on theirs.
_ECHO_SECONDS = 5.0


async def order_model(registry: Registry, name: str, verb: str, model: str) -> None:
    """`verb` is `load`, `unload` or `pull`. The node is told only names that it has listed."""
    node = _find(registry, name)
    listed = sorted({*node.offers, *(offer.model.name for offer in node.report.catalog)})
    if model not in listed:
        message = f"{name} has no model {model!r:.255}. It knows: {', '.join(listed) or 'none'}."
        raise ApiError(404, message, field="model", code="model_not_found")
    command = NodeCommand()
    setattr(command, verb, model)
    await _order(node, command, {"order": verb, "model": model})
    if verb != "pull":
        loaded = verb == "load"
        await _echo(lambda: any(w.model == model for w in registry.workers_on(name)) == loaded)


async def order_drain(registry: Registry, name: str, draining: bool) -> None:
    verb = "drain" if draining else "resume"
    await _order(_find(registry, name), NodeCommand(drain=draining), {"order": verb})
    await _echo(lambda: all(w.draining == draining for w in registry.workers_on(name)))


def _find(registry: Registry, name: str) -> Node:
    if name not in registry.nodes:
        names = ", ".join(sorted(registry.nodes)) or "none"
        message = f"No node is named {name!r:.255}. Joined nodes: {names}."
        raise ApiError(404, message, code="node_not_found")
    return registry.nodes[name]


async def _order(node: Node, command: NodeCommand, fields: dict[str, str]) -> None:
    log.info("ordered a node", extra={"fields": {"node": node.name, **fields}})
    result = await node.order(command)
    if result.error:
        raise ApiError(409, f"On {node.name}: {result.error.rstrip('.')}.", code="order_failed")


async def _echo(shown: Callable[[], bool]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_ECHO_SECONDS):
            while not shown():
                await asyncio.sleep(0.01)
