"""Commands to load, unload and pull models: on one node, or wherever in the cluster."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from coordinator.cluster.loading import LoadAttempts
from coordinator.cluster.members import Node
from coordinator.cluster.registry import Registry
from coordinator.errors import ApiError
from coordinator.security.caller import Caller
from tutti_proto.cluster_pb2 import OFFER_STATE_ON_DISK, OFFER_STATE_PULLING, NodeCommand, Offer

log = logging.getLogger(__name__)

MODEL_VERBS = ("load", "unload", "pull", "stop-pull")
VERBS = (*MODEL_VERBS, "drain", "resume")
# A node answers on its own stream, a moment before or after its workers do on theirs.
_EFFECT_SECONDS = 5.0
# A model counts as in use for a moment after its last reply, and so cannot yet make room.
_IDLE_SECONDS = 3.0
_POLL_SECONDS = 0.1


async def run_command(registry: Registry, name: str, verb: str, model: str) -> None:
    """Returns once the effect shows. The node is sent only model names that it has listed."""
    if (node := registry.nodes.get(name)) is None:
        names = ", ".join(sorted(registry.nodes)) or "none"
        message = f"No node is named {name!r:.255}. Joined nodes: {names}."
        raise ApiError(404, message, code="node_not_found")
    command, fields = NodeCommand(drain=verb == "drain"), {"node": name, "command": verb}
    if verb in MODEL_VERBS:
        listed = sorted({*node.offers, *(offer.model.name for offer in node.report.catalog)})
        if model not in listed:
            known = ", ".join(listed) or "none"
            message = f"{name} has no model {model!r:.255}. It knows: {known}."
            raise ApiError(404, message, field="model", code="model_not_found")
        setattr(command, verb.replace("-", "_"), model)
        fields["model"] = model
    log.info("sent a command", extra={"fields": fields})
    give_up = time.monotonic() + _IDLE_SECONDS
    while (result := await node.call(command)).error:
        if not result.retry or node.closed.done() or time.monotonic() > give_up:
            raise _failed(name, result.error)
        await asyncio.sleep(_POLL_SECONDS)

    def in_effect() -> bool:
        workers = registry.workers_on(name)
        if verb in ("load", "unload"):
            return any(worker.model == model for worker in workers) == (verb == "load")
        return verb in MODEL_VERBS or all(each.load.draining == command.drain for each in workers)

    with suppress(TimeoutError):
        async with asyncio.timeout(_EFFECT_SECONDS):
            while not in_effect():
                await asyncio.sleep(0.01)


async def load_model(
    registry: Registry, model: str, keep_alive: float | None, caller: Caller, timeout: float
) -> None:
    """Load it as a request would, and restart its idle time. Raises ApiError.

    `timeout` bounds the wait for a node that will load it, and not the load.
    """
    attempts, waited = LoadAttempts(), 0.0
    while not (workers := registry.pool(model).serving()):
        attempts.advance(model, registry)
        waited += 0 if attempts.under_way else _POLL_SECONDS
        if attempts.failed or waited > timeout:
            raise attempts.error(model, caller)
        await asyncio.sleep(_POLL_SECONDS)
    nodes = [node for worker in workers if (node := registry.nodes.get(worker.node))]
    await asyncio.gather(*(n.call(NodeCommand(load=model, keep_alive=keep_alive)) for n in nodes))


async def unload_model(registry: Registry, model: str) -> None:
    """From every node that has it loaded. Raises ApiError."""
    names = [n.name for n, offer in registry.offers(model) if offer.state != OFFER_STATE_ON_DISK]
    await asyncio.gather(*(run_command(registry, name, "unload", model) for name in names))


def pull_model(registry: Registry, name: str) -> AsyncIterator[Offer]:
    """Download a card's weights to one node, unless one has them, and yield its progress.

    Raises ApiError: at once if no node could, and from the iterator if the pull fails.
    """
    cards = [(node, offer) for node in registry.nodes.values() for offer in node.report.catalog]
    names = sorted({offer.model.name for _, offer in cards})
    model = registry.target(name, names)
    if registry.find(model):
        return _pull(registry, None, model)
    if model not in names:
        message = f"No node has a card named {name!r:.255}. Cards: {', '.join(names) or 'none'}."
        raise ApiError(404, message, field="model", code="model_not_found")

    def suitability(card: tuple[Node, Offer]) -> tuple[bool, bool, bool, int]:
        report, offer = card[0].report, card[1]
        pulling = offer.state == OFFER_STATE_PULLING
        return pulling, offer.fits, not report.draining, report.memory_free

    node, offer = max((card for card in cards if card[1].model.name == model), key=suitability)
    if not offer.fits:
        message = f"{model!r} fits no node's memory. Choose a smaller model, or add a larger node."
        raise ApiError(409, message, field="model", code="order_failed")
    return _pull(registry, node, model)


async def _pull(registry: Registry, node: Node | None, model: str) -> AsyncIterator[Offer]:
    if node is None:
        return
    await run_command(registry, node.name, "pull", model)
    shown = None
    while model not in node.offers:
        offer = next((each for each in node.report.catalog if each.model.name == model), Offer())
        if node.closed.done():
            raise _failed(node.name, "the node left the cluster")
        if offer.state != OFFER_STATE_PULLING:
            raise _failed(node.name, offer.error or "the pull was stopped")
        if offer != shown:
            yield (shown := offer)
        await asyncio.sleep(_POLL_SECONDS)


def _failed(node: str, reason: str) -> ApiError:
    return ApiError(409, f"On {node}: {reason.rstrip('.')}.", code="order_failed")
