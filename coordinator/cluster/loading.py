"""Requests that no worker can take: a node is asked to load their model, or they time out."""

import asyncio
import logging
import time
from dataclasses import dataclass, field

from coordinator.cluster.dispatcher import Dispatcher
from coordinator.cluster.members import Node
from coordinator.cluster.pool import WorkerPool
from coordinator.cluster.registry import Registry
from coordinator.cluster.request_state import ClusterRequest
from coordinator.errors import ApiError
from coordinator.security.caller import Caller
from tutti_proto import cluster_pb2 as pb

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_NO_NODE = "Start a node that serves it, or resume a drained one."


def reason_for(caller: Caller, reason: str) -> str:
    """A node's reason for a failure. A path may hold spaces, so it cannot just be cut out."""
    if caller.admin or "/" not in reason:
        return reason
    return "its files cannot be used; `runner status` tells an admin why"


@dataclass
class LoadAttempts:
    """The attempts to load one model, for as long as requests wait for it. None downloads."""

    under_way: bool = False  # so waiting makes sense, however long it takes
    failed: bool = False  # every node that has it has failed, or is too small
    reasons: dict[str, str] = field(default_factory=dict)  # by node
    _pending: tuple[Node, asyncio.Future[pb.CommandResult]] | None = None
    _next_try: dict[Node, float] = field(default_factory=dict)
    _failed_nodes: set[Node] = field(default_factory=set)
    _full_nodes: set[Node] = field(default_factory=set)  # of models that are in use

    @property
    def has_asked(self) -> bool:
        return self._pending is not None

    def advance(self, model: str, registry: Registry) -> None:
        self._collect()
        offers = [(n, offer) for n, offer in registry.offers(model) if not n.report.draining]
        asked = self._pending[0] if self._pending else None
        # A worker that restarts after an error may never come up, unless we have just asked for it.
        self.under_way = loading = any(
            offer.state == pb.OFFER_STATE_LOADING and (node is asked or not offer.error)
            for node, offer in offers
        )
        self.failed, candidates = bool(offers), []
        for node, offer in offers:
            on_disk = offer.state == pb.OFFER_STATE_ON_DISK
            if on_disk and not offer.fits:
                self.reasons[node.name] = "it does not fit this node's memory"
                continue
            if offer.error:
                self.reasons.setdefault(node.name, offer.error)
            if node not in self._failed_nodes:
                self.failed = False
                self.under_way |= _is_loading(node)  # another model, whose turn comes first
                if on_disk and self._next_try.get(node, 0) <= time.monotonic():
                    candidates.append(node)
        if candidates and not (asked or loading):
            # A model in use is preempted only if no node has room. By name in a tie, so that all
            # coordinators ask the same node.
            with_room = [node for node in candidates if node not in self._full_nodes]
            node = max(with_room or candidates, key=lambda n: (n.report.memory_free, n.name))
            log.info("loading on request", extra={"fields": {"model": model, "node": node.name}})
            self._pending = (node, node.call(pb.NodeCommand(load=model, preempt=not with_room)))

    def explain(self, caller: Caller) -> str:
        reasons = {node: reason_for(caller, why).rstrip(".") for node, why in self.reasons.items()}
        return " ".join(f"On {node}: {why}." for node, why in reasons.items()) or _NO_NODE

    def error(self, model: str, caller: Caller) -> ApiError:
        message = f"The model {model!r} cannot be loaded. {self.explain(caller)}"
        return ApiError(503, message, code="model_load_failed")

    def _collect(self) -> None:
        if self._pending is None or not self._pending[1].done():
            return
        node, result = self._pending[0], self._pending[1].result()
        self._pending = None
        self._next_try[node] = time.monotonic() + _RETRY_SECONDS
        if result.error:
            self.reasons[node.name] = result.error
            (self._full_nodes if result.retry else self._failed_nodes).add(node)


def _is_loading(node: Node) -> bool:
    return any(o.state == pb.OFFER_STATE_LOADING and not o.error for o in node.offers.values())


class Loader:
    def __init__(self, registry: Registry, dispatcher: Dispatcher, timeout: float) -> None:
        self._registry = registry
        self._dispatcher = dispatcher
        self._timeout = timeout
        self._attempts: dict[str, LoadAttempts] = {}

    def check(self, pool: WorkerPool, seconds: float = 0.0) -> None:
        """`seconds` have passed since the last check."""
        if pool.queue and not self._registry.known(pool.model):
            self._dispatcher.respell(pool)
        served = bool(pool.queue and pool.serving())
        unserved = [
            s for s in pool.queue if not served or (s.constrained and not pool.can_serve(s))
        ]
        if unserved:
            attempts = self._attempts.setdefault(pool.model, LoadAttempts())
            attempts.advance(pool.model, self._registry)
            for state in () if attempts.under_way else unserved:
                state.unserved_seconds += seconds
                if error := self._error_for(state, pool, attempts):
                    self._dispatcher.abort(state, error)
        if not (unserved and pool.queue):
            self._attempts.pop(pool.model, None)

    def _error_for(
        self, state: ClusterRequest, pool: WorkerPool, attempts: LoadAttempts
    ) -> ApiError | None:
        model, timeout = pool.model, self._timeout
        if not self._registry.known(model):
            return None if self._registry.starting() else self._registry.unknown(model, model)
        if not attempts.has_asked and (error := pool.outdated_for(state)):
            return error
        if attempts.failed and time.monotonic() - pool.last_departure > timeout:
            return attempts.error(model, state.caller)
        if state.unserved_seconds < timeout:
            return None
        lost = f"The worker on {state.nodes[-1]} was lost. " if state.nodes else ""
        cure = attempts.explain(state.caller)
        if state.only_node:
            cure = "The request was pinned to that node by X-Tutti-Node."
        elif pool.serving() and state.newer_options:
            cure = "Those that run are of an older release. Upgrade Tutti on them."
        elif pool.serving() and state.has_images:
            cure = "Those that run cannot see images, or have too small a --context for it."
        elif pool.serving():
            cure = "Those that run have too small a --context for it, or other weights."
        message = f"{lost}No worker of {model!r} was available within {timeout:g} s. {cure}"
        return ApiError(503, message, code="no_worker", retry_after=5)
