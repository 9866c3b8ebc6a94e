"""A node: which models it runs, and what it tells its coordinators."""

import asyncio
import logging
import secrets
from dataclasses import dataclass, replace
from importlib.metadata import version

from runner.engines.interface import EngineSettings
from runner.engines.machine import Device
from runner.errors import RunnerError
from runner.models.progress import format_size
from runner.node.control import NoRoomYet
from runner.node.endpoint import Endpoint
from runner.node.membership import JoinConfig, Membership
from runner.node.messages import DesiredState, Ready, WorkerConfig
from runner.node.model_store import ModelStore, StoredModel
from runner.node.worker_supervisor import WorkerSupervisor
from tutti_proto import cluster_pb2 as wire

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NodeSettings:
    name: str
    engine: str
    device: Device
    engine_settings: EngineSettings
    memory: int  # what loaded models may need in all
    stall_timeout: float
    drain_timeout: float


class Node:
    def __init__(self, settings: NodeSettings, store: ModelStore, join: JoinConfig) -> None:
        self._settings = settings
        self._store = store
        self._instance = secrets.token_hex(8)
        self._version = version("tutti-runner")
        self._membership = Membership(join, self, self._joined)
        self._desired = DesiredState()
        self._workers: dict[str, WorkerSupervisor] = {}
        self._making_room = asyncio.Lock()

    @property
    def is_ready(self) -> bool:
        """In a cluster, taking requests, and with a model loaded."""
        loaded = any(worker.ready for worker in self._workers.values())
        return loaded and self._membership.is_joined and not self._desired.draining

    async def run(self) -> None:
        """Stay in the cluster until cancelled. Raises RunnerError if it is refused."""
        watching = asyncio.create_task(self._store.watch(self._membership.report_soon))
        try:
            await self._membership.run()
        finally:
            watching.cancel()

    async def close(self) -> None:
        """End every worker at once."""
        await asyncio.gather(*(worker.stop(0) for worker in self._workers.values()))

    async def start(self, name: str) -> Ready | None:
        """Load a model whatever it needs. Raises RunnerError if that fails."""
        return await self._loaded(name, self._workers.get(name) or self._launch(name))

    async def drain(self) -> None:
        """Hand running replies to other nodes, or finish them if there are none."""
        self._update(replace(self._desired, draining=True, stopping=True))
        await asyncio.gather(*(self._unload(name) for name in list(self._workers)))

    async def execute(self, command: wire.NodeCommand) -> None:
        match command.WhichOneof("command"):
            case "load":
                await self._load_on_request(self._store.get(command.load))
            case "unload":
                await self._unload(self._store.get(command.unload).spec.name)
            case "pull":
                model = self._store.get(command.pull)
                self._check_fit(model)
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
            device=settings.device.name,
            memory_total=settings.memory,
            memory_free=max(self._room(), 0),
            offers=[offer for offer in offers if offer.state not in remote],
            catalog=[offer for offer in offers if offer.state in remote],
            draining=self._desired.draining,
            version=self._version,
        )

    def _offer(self, model: StoredModel) -> wire.Offer:
        worker = self._workers.get(model.spec.name)
        if worker:
            state = wire.OFFER_STATE_LOADED if worker.ready else wire.OFFER_STATE_LOADING
        elif model.pulling:
            state = wire.OFFER_STATE_PULLING
        else:
            state = wire.OFFER_STATE_ON_DISK if model.files else wire.OFFER_STATE_ABSENT
        return wire.Offer(
            model=model.info,
            state=state,
            memory_need=model.need,
            fits=self._fits(model),
            error=worker.error if worker else model.error,
            pulled_bytes=model.progress[0],
            pull_total_bytes=model.progress[1],
        )

    async def _load_on_request(self, model: StoredModel) -> None:
        name = model.spec.name
        async with self._making_room:
            if not (worker := self._workers.get(name)):
                if self._desired.draining:
                    raise RunnerError("this node is draining: resume it first")
                self._check_fit(model)
                await self._make_room(model)
                worker = self._launch(name)
        await self._loaded(name, worker)

    async def _make_room(self, model: StoredModel) -> None:
        # A model that the operator named may need all of the memory, and more.
        need = min(model.need, self._settings.memory)
        idle = [name for name, worker in self._workers.items() if worker.is_idle]
        if self._room() + sum(self._store.models[name].need for name in idle) < need:
            raise NoRoomYet(f"{model.spec.name} fits only once a model that is in use is idle")
        for name in sorted(idle, key=lambda name: self._workers[name].last_used):
            if self._room() < need:
                log.info("unloading %s to make room for %s", name, model.spec.name)
                await self._unload(name)

    def _launch(self, name: str) -> WorkerSupervisor:
        settings, model = self._settings, self._store.get(name)
        if not model.files:
            raise RunnerError(f"{name} is not on this node's disk: run `runner pull {name}` there")
        config = WorkerConfig(
            settings.name,
            self._instance,
            settings.engine,
            model.files,
            replace(settings.engine_settings, memory_bytes=self._share(model)),
            log.getEffectiveLevel(),
        )
        changed = self._membership.report_soon
        # The coordinator gives up on a hung worker first, and moves its replies.
        worker = WorkerSupervisor(config, self._desired, settings.stall_timeout + 5, changed)
        self._workers[name], model.error = worker, ""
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

    def _share(self, model: StoredModel) -> int:
        """Its need, and an even part of what the named and the loaded models leave.

        Free memory plays no part, so that a model gets the same context at every start.
        """
        memory, models = self._settings.memory, self._store.models.items()
        needs = [m.need for name, m in models if m is model or m.named or name in self._workers]
        share = model.need + max(memory - sum(needs), 0) // len(needs)
        # The operator may name a model whose weights alone are larger.
        return min(share, memory) if model.info.size_bytes < memory else share

    def _room(self) -> int:
        return self._settings.memory - sum(self._store.models[name].need for name in self._workers)

    def _fits(self, model: StoredModel) -> bool:
        return model.named or model.need <= self._settings.memory

    def _check_fit(self, model: StoredModel) -> None:
        if not self._fits(model):
            raise RunnerError(
                f"{model.spec.name} needs {format_size(model.need)} and this node has "
                f"{format_size(self._settings.memory)}: use a larger node, or raise --memory"
            )

    def _joined(self, coordinators: frozenset[Endpoint]) -> None:
        self._update(replace(self._desired, coordinators=coordinators))

    def _update(self, desired: DesiredState) -> None:
        self._desired = desired
        for worker in self._workers.values():
            worker.update(desired)
        self._membership.report_soon()
