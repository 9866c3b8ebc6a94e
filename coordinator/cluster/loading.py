"""Load on request: getting a worker for a model that nodes have on disk. It never downloads."""

import asyncio
import logging
import time
from dataclasses import dataclass, field

from coordinator.cluster.node import Node
from coordinator.cluster.registry import Registry
from tutti_proto.cluster_pb2 import (
    OFFER_STATE_LOADING,
    OFFER_STATE_ON_DISK,
    CommandResult,
    NodeCommand,
)

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


@dataclass
class Search:
    """The tries to load one model, for as long as requests wait for it."""

    under_way: bool = False  # a node is loading it, so waiting makes sense however long it takes
    hopeless: bool = False  # every node that has it has failed, or is too small
    reasons: dict[str, str] = field(default_factory=dict)  # by node
    _order: tuple[Node, asyncio.Future[CommandResult]] | None = None
    _next_try: dict[Node, float] = field(default_factory=dict)
    _failed: set[Node] = field(default_factory=set)

    def advance(self, model: str, registry: Registry) -> None:
        self._collect()
        offers = [(n, offer) for n, offer in registry.offers(model) if not n.report.draining]
        ordered = self._order[0] if self._order else None
        # A worker that restarts after an error may never come up, unless we have just asked for it.
        self.under_way = any(
            offer.state == OFFER_STATE_LOADING and (node is ordered or not offer.error)
            for node, offer in offers
        )
        for node, offer in offers:
            if offer.state == OFFER_STATE_ON_DISK and not offer.fits:
                self.reasons[node.name] = "it does not fit this node's memory"
            elif offer.error:
                self.reasons.setdefault(node.name, offer.error)
        hopeful = [
            (node, offer)
            for node, offer in offers
            if node not in self._failed and (offer.fits or offer.state != OFFER_STATE_ON_DISK)
        ]
        self.hopeless = bool(offers) and not hopeful
        if ordered or self.under_way:
            return
        now = time.monotonic()
        nodes = [
            node
            for node, offer in hopeful
            if offer.state == OFFER_STATE_ON_DISK and self._next_try.get(node, 0) <= now
        ]
        if nodes:
            # By name in a tie, so that all coordinators ask the same node.
            node = max(nodes, key=lambda node: (node.report.memory_free, node.name))
            log.info("loading on request", extra={"fields": {"model": model, "node": node.name}})
            self._order = (node, node.order(NodeCommand(load=model)))

    def _collect(self) -> None:
        if self._order is None or not self._order[1].done():
            return
        node, result = self._order[0], self._order[1].result()
        self._order = None
        self._next_try[node] = time.monotonic() + _RETRY_SECONDS
        if result.error:
            self.reasons[node.name] = result.error
            if not result.retry:
                self._failed.add(node)

    def explanation(self) -> str:
        return " ".join(f"On {node}: {why.rstrip('.')}." for node, why in self.reasons.items())
