"""Nodes, workers and other coordinators joining and leaving, and those that are refused."""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass

from grpc import StatusCode

from coordinator.cluster.dispatcher import Dispatcher
from coordinator.cluster.members import Node, Worker
from coordinator.cluster.probes import start_probes
from coordinator.cluster.registry import MAX_NAME, Registry
from coordinator.metrics import Metrics
from coordinator.store import Store
from tutti_proto.cluster_pb2 import (
    OFFER_STATE_ON_DISK,
    NodeCommand,
    NodeReport,
    Welcome,
    WorkerHello,
    WorkerReport,
)

log = logging.getLogger(__name__)

_ANNOUNCE_SECONDS = 1.0
_REPLACED = "it has connected again"
_KEPT_REFUSALS = 50
_REFUSAL_SECONDS = 300.0


class JoinError(Exception):
    def __init__(self, status: StatusCode, reason: str, node: str = "") -> None:
        super().__init__(reason)
        self.status = status
        self.node = node


@dataclass
class Refusal:
    node: str  # empty if it was refused before it could say
    address: str
    reason: str
    time: float  # of the last attempt, in Unix seconds
    attempts: int = 1


class Membership:
    def __init__(self, registry: Registry, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self.coordinator = secrets.token_hex(8)
        self.peers: list[str] = []
        self._registry = registry
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._refusals: dict[tuple[str, str, str], Refusal] = {}

    def add_node(self, report: NodeReport) -> Node:
        """Raises JoinError."""
        self._check_name(report.name, report.instance)
        if old := self._registry.nodes.get(report.name):
            self.drop_node(old, _REPLACED)
        node = self._registry.nodes[report.name] = Node(report)
        self._welcome(node)
        # If it is still refused anything, that will recur.
        self._refusals = {key: each for key, each in self._refusals.items() if key[0] != node.name}
        fields = {"node": node.name, "engine": report.engine, "device": report.device}
        log.info("node joined", extra={"fields": fields})
        return node

    def drop_node(self, node: Node, reason: str) -> None:
        if self._registry.nodes.get(node.name) is not node:
            return
        for name in node.offers:
            if model := self._registry.find(name):
                self._registry.note_departure(model)
        del self._registry.nodes[node.name]
        node.close(reason)
        log.info("node left", extra={"fields": {"node": node.name, "reason": reason}})

    def add_worker(self, report: WorkerReport) -> Worker:
        """Raises JoinError."""
        hello = report.hello
        self._check_name(hello.node, hello.instance)
        self._check_vocabulary(hello)
        pool = self._registry.pool(hello.model.name)
        if old := pool.workers.get(hello.node):
            self.drop_worker(old, _REPLACED)
        worker = Worker(hello)
        pool.add(worker)
        self._metrics.introduce(worker.model)
        log.info("worker joined", extra={"fields": {"node": worker.node, "model": worker.model}})
        worker.observe(report.load)
        pool.review(worker)
        start_probes(pool)
        self._dispatcher.dispatch(pool)
        return worker

    def drop_worker(self, worker: Worker, reason: str) -> None:
        if worker.closed.done():
            return
        worker.close(reason)
        pool = self._registry.pool(worker.model)
        self._registry.note_departure(pool.info)
        earlier = pool.last_departure
        pool.remove(worker)
        if self._is_unloaded(worker):  # no request should wait for it to come back
            pool.last_departure = earlier
        moved = len(worker.assigned)
        fields = {"node": worker.node, "model": worker.model, "reason": reason, "requests": moved}
        level = logging.WARNING if moved else logging.INFO
        log.log(level, "worker left", extra={"fields": fields})
        self._dispatcher.evacuate(worker, "lost")

    def _is_unloaded(self, worker: Worker) -> bool:
        """On purpose, by a node that stays."""
        if (node := self._registry.nodes.get(worker.node)) is None or node.report.draining:
            return False
        offer = node.offers.get(worker.model)
        return offer is not None and (offer.unloading or offer.state == OFFER_STATE_ON_DISK)

    def drop_all(self, reason: str) -> None:
        for node in list(self._registry.nodes.values()):
            self.drop_node(node, reason)
        for worker in [w for pool in self._registry.pools.values() for w in pool.workers.values()]:
            self.drop_worker(worker, reason)

    def _check_name(self, name: str, instance: str) -> None:
        if not name.isprintable() or not 0 < len(name) <= MAX_NAME:
            reason = f"a node's name must be 1 to {MAX_NAME} printable characters; set --name"
            raise JoinError(StatusCode.FAILED_PRECONDITION, reason)
        holders = {worker.hello.instance for worker in self._registry.workers_on(name)}
        if node := self._registry.nodes.get(name):
            holders.add(node.report.instance)
        if holders - {instance}:
            reason = f"another node is already named {name!r}; give this one another --name"
            raise JoinError(StatusCode.ALREADY_EXISTS, reason, name)

    def _check_vocabulary(self, hello: WorkerHello) -> None:
        pool = self._registry.pool(hello.model.name)
        pool.vocabularies.add(hello)
        for node, other in pool.workers.items():
            hashes = (hello.model.vocabulary_hash, other.hello.model.vocabulary_hash)
            if node == hello.node or pool.vocabularies.shared_ids(*hashes):
                continue
            reason = (
                f"{hello.model.name!r} has a different vocabulary on {hello.node!r} than on "
                f"{node!r}; serve one of them under another name, as --model NAME=SOURCE"
            )
            if older := [each.node for each in (hello, other.hello) if not each.vocabulary_size]:
                reason += f", or if only their last tokens differ, upgrade {' and '.join(older)}"
            raise JoinError(StatusCode.FAILED_PRECONDITION, reason, hello.node)

    def note_refusal(self, error: JoinError, address: str) -> None:
        """Keep it for the operator to see. A node that keeps trying is logged once."""
        key = (error.node, address, str(error))
        earlier = self._refusals.pop(key, None)
        refusal = self._refusals[key] = Refusal(*key, time.time())
        if earlier is not None and refusal.time - earlier.time < _REFUSAL_SECONDS:
            refusal.attempts += earlier.attempts
        else:
            fields = {"node": error.node, "address": address, "reason": refusal.reason}
            log.warning("refused a node", extra={"fields": fields})
        if len(self._refusals) > _KEPT_REFUSALS:
            del self._refusals[next(iter(self._refusals))]

    def recent_refusals(self) -> list[Refusal]:
        since = time.time() - _REFUSAL_SECONDS
        return [refusal for refusal in reversed(self._refusals.values()) if refusal.time > since]

    async def announce(self, store: Store, address: str) -> None:
        """Keep this coordinator listed in the store, and the nodes told of the others."""
        while True:
            peers = await store.announce(address)
            if peers != self.peers:
                self.peers = peers
                log.info("coordinators changed", extra={"fields": {"peers": peers}})
                for node in self._registry.nodes.values():
                    self._welcome(node)
            await asyncio.sleep(_ANNOUNCE_SECONDS)

    def _welcome(self, node: Node) -> None:
        node.send(NodeCommand(welcome=Welcome(peers=self.peers, coordinator=self.coordinator)))
