"""A node: which models it runs, and what it tells its coordinators."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version

from runner.engines.interface import EngineSettings
from runner.errors import RunnerError
from runner.node.control import NoRoomYet
from runner.node.endpoint import Endpoint
from runner.node.launcher import WorkerLauncher
from runner.node.membership import JoinConfig, Membership
from runner.node.memory import MemoryBudget
from runner.node.messages import CacheSettings, DesiredState, Ready, WorkerConfig
from runner.node.model_store import ModelStore, StoredModel
from runner.node.tasks import running
from runner.node.worker_supervisor import WorkerSupervisor
from tutti_proto import cluster_pb2 as wire
from tutti_proto.transport import TURN_SECONDS

log = logging.getLogger(__name__)

_TURN_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class NodeSettings:
    name: str
    engine: str  # the one that it prefers
    engine_settings: EngineSettings
    memory: int | None  # what loaded models may need in all, if not the device's total
    stall_timeout: float
    drain_timeout: float
    cache: CacheSettings


class Node:
    def __init__(
        self, settings: NodeSettings, launcher: WorkerLauncher, store: ModelStore, join: JoinConfig
    ) -> None:
        self._settings = settings
        self._launcher = launcher
        self._store = store
        self._instance = secrets.token_hex(8)
        self._version = version("tutti-runner")
        self._membership = Membership(join, self, self._joined)
        self._desired = DesiredState()
        self._workers: dict[str, WorkerSupervisor] = {}
        self._memory = MemoryBudget(settings.memory, launcher.devices, store.models, self._workers)
        self._making_room = asyncio.Lock()  # first come, first served
        self._awaiting_turn: list[str] = []

    @property
    def is_ready(self) -> bool:
        """In a cluster, taking requests, and with a model loaded."""
        loaded = any(worker.ready for worker in self._workers.values())
        return loaded and self._membership.is_joined and not self._desired.draining

    def has_work(self) -> bool:
        pulling = any(model.pulling for model in self._store.models.values())
        return pulling or not all(worker.is_idle for worker in self._workers.values())

    async def run(self) -> None:
        """Stay in the cluster until cancelled. Raises RunnerError if it is refused."""
        async with running(self._store.watch(self._membership.report_soon)):
            await self._membership.run()

    async def close(self) -> None:
        """End every worker at once."""
        await asyncio.gather(*(worker.stop(0) for worker in self._workers.values()))

    async def start(self, name: str) -> Ready | None:
        """Pull and load a model, whatever it needs. Raises RunnerError if that fails."""
        model = self._store.get(name)
        self._store.pull(model, self._membership.report_soon)
        if model.pulling:
            await model.pulling
        if not model.files:
            raise RunnerError(model.error)
        return await self._loaded(name, self._workers.get(name) or self._launch(model))

    async def drain(self) -> None:
        """Hand running replies to other nodes, or finish them if there are none."""
        self._update(replace(self._desired, draining=True, stopping=True))
        await asyncio.gather(*(self._unload(name) for name in list(self._workers)))

    async def execute(self, command: wire.NodeCommand) -> None:
        match command.WhichOneof("command"):
            case "load":
                await self._load_on_request(self._store.get(command.load), command.preempt)
            case "unload":
                await self._unload(self._store.get(command.unload).spec.name)
            case "pull":
                model = self._store.get(command.pull)
                self._memory.check_fit(model)
                self._store.pull(model, self._membership.report_soon)
            case "drain":
                draining = command.drain or self._desired.stopping
                self._update(replace(self._desired, draining=draining))
            case _:
                raise RunnerError("this node does not know that command: upgrade it")

    def report(self) -> wire.NodeReport:
        settings = self._settings
        offers = [self._offer(model) for model in self._store.models.values()]
        remote = (wire.OFFER_STATE_ABSENT, wire.OFFER_STATE_PULLING)
        return wire.NodeReport(
            name=settings.name,
            instance=self._instance,
            engine=settings.engine,
            device=self._launcher.devices[settings.engine].name,
            memory_total=self._memory.total,
            memory_free=max(self._memory.free, 0),
            offers=[offer for offer in offers if offer.state not in remote],
            catalog=[offer for offer in offers if offer.state in remote],
            draining=self._desired.draining,
            version=self._version,
            honors_cache_salt=True,
        )

    def _offer(self, model: StoredModel) -> wire.Offer:
        worker = self._workers.get(model.spec.name)
        offer = wire.Offer(
            model=model.info,
            engine=model.spec.engine,
            state=wire.OFFER_STATE_LOADING,
            memory_need=model.need,
            fits=self._memory.fits(model),
            error=worker.error if worker else model.error,
        )
        if model.spec.name in self._awaiting_turn:
            offer.load_stage = "waiting for its turn"
        elif worker and worker.ready:
            offer.state = wire.OFFER_STATE_LOADED
        elif worker:
            offer.MergeFrom(wire.Offer(load_stage="loading", load_fraction=worker.load_fraction))
        elif model.pulling:
            done, total, offer.load_stage = model.progress
            offer.state, offer.pulled_bytes = wire.OFFER_STATE_PULLING, done
            if total:
                offer.pull_total_bytes, offer.load_fraction = total, done / total
        else:
            offer.state = wire.OFFER_STATE_ON_DISK if model.files else wire.OFFER_STATE_ABSENT
        return offer

    async def _load_on_request(self, model: StoredModel, preempt: bool) -> None:
        name = model.spec.name
        worker = self._workers.get(name)
        if not worker or worker.is_stopping:
            self._memory.check_fit(model)
            if not model.files:
                cure = f"run `runner pull {name}` there"
                raise RunnerError(f"{name} is not on this node's disk: {cure}")
            if not preempt and self._awaiting_turn:
                raise NoRoomYet(f"{self._awaiting_turn[0]} is waiting for its turn")
            with self._queued(name) if preempt else nullcontext():
                async with self._making_room:
                    worker = await self._launch_when_room(model, preempt)
        await self._loaded(name, worker)

    @contextmanager
    def _queued(self, name: str) -> Iterator[None]:
        self._awaiting_turn.append(name)
        self._membership.report_soon()
        try:
            yield
        finally:
            self._awaiting_turn.remove(name)
            self._membership.report_soon()

    async def _launch_when_room(self, model: StoredModel, preempt: bool) -> WorkerSupervisor:
        if worker := self._workers.get(model.spec.name):
            if not worker.is_stopping:
                return worker
            await self._unload(model.spec.name)
        # A model that the operator named may need all of the memory, and more.
        need = min(model.need, self._memory.total)
        while not self._desired.draining:
            if self._memory.free >= need:
                return self._launch(model)
            evictable = self._evictable(preempt)
            if self._memory.free + sum(self._store.get(name).need for name in evictable) >= need:
                log.info("unloading %s to make room for %s", evictable[0], model.spec.name)
                await self._unload(evictable[0])
            elif preempt:
                await asyncio.sleep(_TURN_POLL_SECONDS)
            else:
                raise NoRoomYet(f"{model.spec.name} fits only once a model that is in use is idle")
        raise RunnerError("this node is draining: resume it first")

    def _evictable(self, preempt: bool) -> list[str]:
        """Least recently used first: the idle, and with `preempt` those that had their turn."""
        workers, turn_began = self._workers, time.monotonic() - TURN_SECONDS
        names = [
            name
            for name, worker in workers.items()
            if worker.is_idle or (preempt and worker.first_ready <= turn_began)
        ]
        return sorted(names, key=lambda name: workers[name].last_used)

    def _launch(self, model: StoredModel) -> WorkerSupervisor:
        settings, changed = self._settings, self._membership.report_soon
        assert model.files
        config = WorkerConfig(
            settings.name,
            self._instance,
            model.spec.engine,
            model.files,
            model.info.size_bytes,
            replace(settings.engine_settings, memory_bytes=self._memory.share(model)),
            log.getEffectiveLevel(),
            settings.cache,
        )
        # The coordinator gives up on a hung worker first, and moves its replies.
        stall_timeout = settings.stall_timeout + 5
        worker = WorkerSupervisor(self._launcher, config, self._desired, stall_timeout, changed)
        self._workers[model.spec.name], model.error = worker, ""
        changed()
        return worker

    async def _loaded(self, name: str, worker: WorkerSupervisor) -> Ready | None:
        model = self._store.models[name]
        try:
            await worker.loaded()
        except RunnerError:
            model.error = worker.error
            self._forget(name, worker)
            raise
        if worker.ready:
            model.info = worker.ready.info
            self._membership.report_soon()
        return worker.ready

    async def _unload(self, name: str) -> None:
        if worker := self._workers.get(name):
            await worker.stop(self._settings.drain_timeout)
            self._forget(name, worker)

    def _forget(self, name: str, worker: WorkerSupervisor) -> None:
        if self._workers.get(name) is worker:
            del self._workers[name]
        self._membership.report_soon()

    def _joined(self, coordinators: frozenset[Endpoint]) -> None:
        self._update(replace(self._desired, coordinators=coordinators))

    def _update(self, desired: DesiredState) -> None:
        self._desired = desired
        for worker in self._workers.values():
            worker.update(desired)
        self._membership.report_soon()
