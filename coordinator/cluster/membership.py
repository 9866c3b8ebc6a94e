"""Nodes, workers and other coordinators coming and going."""

import asyncio
import logging
import secrets

from coordinator.cluster.dispatcher import Dispatcher
from coordinator.cluster.node import Node
from coordinator.cluster.registry import Registry
from coordinator.cluster.worker import Worker
from coordinator.metrics import Metrics
from coordinator.store import Store
from tutti_proto.cluster_pb2 import NodeCommand, NodeReport, Welcome, WorkerReport

log = logging.getLogger(__name__)

_ANNOUNCE_SECONDS = 1.0
_REPLACED = "it has connected again"


class Membership:
    def __init__(self, registry: Registry, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self.coordinator = secrets.token_hex(8)
        self.peers: list[str] = []
        self._registry = registry
        self._dispatcher = dispatcher
        self._metrics = metrics

    def add_node(self, report: NodeReport) -> Node:
        """Raises JoinError."""
        self._registry.check_name(report.name, report.instance)
        if old := self._registry.nodes.get(report.name):
            self.drop_node(old, _REPLACED)
        node = self._registry.nodes[report.name] = Node(report)
        self._welcome(node)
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
        self._registry.check_name(hello.node, hello.instance)
        self._registry.check_vocabulary(hello)
        pool = self._registry.pool(hello.model.name)
        if old := pool.workers.get(hello.node):
            self.drop_worker(old, _REPLACED)
        worker = Worker(hello)
        pool.add(worker)
        self._metrics.introduce(worker.model)
        log.info("worker joined", extra={"fields": {"node": worker.node, "model": worker.model}})
        worker.observe(report.load)
        pool.review(worker)
        self._dispatcher.dispatch(pool)
        return worker

    def drop_worker(self, worker: Worker, reason: str) -> None:
        if worker.link.closed.done():
            return
        worker.link.close(reason)
        pool = self._registry.pool(worker.model)
        self._registry.note_departure(pool.info)
        pool.remove(worker)
        moved = len(worker.tickets)
        fields = {"node": worker.node, "model": worker.model, "reason": reason, "requests": moved}
        level = logging.WARNING if moved else logging.INFO
        log.log(level, "worker left", extra={"fields": fields})
        self._dispatcher.evacuate(worker, "lost")

    def drop_all(self, reason: str) -> None:
        for node in list(self._registry.nodes.values()):
            self.drop_node(node, reason)
        for worker in [w for pool in self._registry.pools.values() for w in pool.workers.values()]:
            self.drop_worker(worker, reason)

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
        node.link.send(NodeCommand(welcome=Welcome(peers=self.peers, coordinator=self.coordinator)))
