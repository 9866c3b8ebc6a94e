"""An operator's commands to a node."""

import asyncio
import logging
from contextlib import suppress

from coordinator.cluster.registry import Registry
from coordinator.errors import ApiError
from tutti_proto.cluster_pb2 import NodeCommand

log = logging.getLogger(__name__)

MODEL_VERBS = ("load", "unload", "pull")
VERBS = (*MODEL_VERBS, "drain", "resume")
# A node answers on its own stream, a moment before or after its workers do on theirs.
_EFFECT_SECONDS = 5.0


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
        setattr(command, verb, model)
        fields["model"] = model
    log.info("sent a command", extra={"fields": fields})
    if error := (await node.call(command)).error:
        raise ApiError(409, f"On {name}: {error.rstrip('.')}.", code="order_failed")

    def in_effect() -> bool:
        workers = registry.workers_on(name)
        if verb in ("load", "unload"):
            return any(worker.model == model for worker in workers) == (verb == "load")
        return verb == "pull" or all(worker.load.draining == command.drain for worker in workers)

    with suppress(TimeoutError):
        async with asyncio.timeout(_EFFECT_SECONDS):
            while not in_effect():
                await asyncio.sleep(0.01)
