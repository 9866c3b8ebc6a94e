"""A node: which models it runs, and what it tells its coordinators."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version

from runner.engines.interface import EngineSettings
from runner.errors import RunnerError
from runner.models.spec import ModelSpec
from runner.node.endpoint import Endpoint
from runner.node.launcher import WorkerLauncher
from runner.node.loader import Loader
from runner.node.membership import JoinConfig, Membership
from runner.node.memory import MemoryBudget
from runner.node.messages import CacheSettings, DesiredState, Ready, WorkerConfig
from runner.node.model_store import ModelStore, StoredModel
from runner.node.reload import reload_models
from runner.node.tasks import running
from runner.node.worker_supervisor import Unloaded, WorkerSupervisor
from tutti_proto import cluster_pb2 as wire

log = logging.getLogger(__name__)

_LATEST_EXPIRY = 2**37  # a later one is no date that clients can read


@dataclass(frozen=True)
class NodeSettings:
    name: str
    engine: str  # the one that it prefers
    engine_settings: EngineSettings
    memory: int | None  # what loaded models may need in all, if not the device's total
    stall_timeout: float
    drain_timeout: float
    cache: CacheSettings
    idle_timeout: float | None = None  # for models whose requests set no keep-alive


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
        self._changed = self._membership.report_soon
        self._loader = Loader(
            store,
            self._workers,
            self._memory,
            self._supervise,
            lambda: self._desired.draining,
            self._changed,
            settings.drain_timeout,
        )
        self._reloading = asyncio.Lock()
        self.on_reload: Callable[[], Awaitable[wire.CommandResult]] | None = None

    @property
    def is_ready(self) -> bool:
        """In a cluster, taking requests, and with a model that is loaded or loads on request."""
        workers = self._workers.values()
        can_load = self._loader.has_loaded and not any(worker.error for worker in workers)
        serves = can_load or any(worker.ready for worker in workers)
        return serves and self._membership.is_joined and not self._desired.draining

    def has_work(self) -> bool:
        pulling = any(model.pulling for model in self._store.models.values())
        return pulling or not all(worker.is_idle for worker in self._workers.values())

    async def run(self) -> None:
        """Stay in the cluster until cancelled. Raises RunnerError if it is refused."""
        async with (
            running(self._store.watch(self._changed)),
            running(self._loader.unload_when_idle(self._settings.idle_timeout)),
        ):
            await self._membership.run()

    async def close(self) -> None:
        """End every worker at once."""
        await asyncio.gather(*(worker.stop(0) for worker in self._workers.values()))

    async def start(self, name: str) -> Ready | None:
        """Pull and load a model, whatever it needs. None if the operator stops that.

        Raises RunnerError if it fails.
        """
        if not (model := self._store.models.get(name)):  # a reload has removed it
            return None
        self._store.pull(model, self._changed)
        if model.pulling:
            await asyncio.wait([model.pulling])
        if model.files:
            with suppress(Unloaded):
                return await self._loader.start(name)
        if model.error:
            raise RunnerError(model.error)
        return None

    async def reload(self, named: Sequence[ModelSpec], catalog: Sequence[ModelSpec]) -> list[str]:
        """See `reload_models`."""
        async with self._reloading:
            return await reload_models(self._loader, named, catalog)

    async def drain(self) -> None:
        """Hand running replies to other nodes, or finish them if there are none."""
        self._update(replace(self._desired, draining=True, stopping=True))
        await asyncio.gather(*(self._loader.unload(name) for name in list(self._workers)))

    async def execute(self, command: wire.NodeCommand) -> wire.CommandResult | None:
        match command.WhichOneof("command"):
            case "load":
                worker = await self._loader.load(command.load, command.preempt)
                worker.last_used = time.monotonic()
                if command.HasField("keep_alive"):
                    worker.keep_alive = command.keep_alive
            case "unload":
                await self._loader.unload(self._store.get(command.unload).spec.name)
            case "pull":
                model = self._store.get(command.pull)
                self._memory.check_fit(model)
                self._store.pull(model, self._changed)
            case "stop_pull":
                await self._store.stop_pull(self._store.get(command.stop_pull))
            case "drain":
                draining = command.drain or self._desired.stopping
                self._update(replace(self._desired, draining=draining))
            case "reload" if self.on_reload:
                return await self.on_reload()
            case _:
                raise RunnerError("this node does not know that command: upgrade it")
        return None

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
            program=model.spec.program,
            named=model.named,
        )
        if model.spec.name in self._loader.awaiting_turn and (not worker or worker.is_stopping):
            offer.load_stage = "finishing its replies" if worker else "waiting for its turn"
            offer.error = ""  # or requests would not wait
        elif worker and worker.is_stopping:
            offer.state, offer.unloading, offer.error = wire.OFFER_STATE_LOADED, True, ""
        elif worker and worker.ready:
            offer.state = wire.OFFER_STATE_LOADED
            expires = time.time() + worker.seconds_left(self._settings.idle_timeout)
            offer.expires = round(expires) if expires < _LATEST_EXPIRY else 0
        elif worker:
            offer.MergeFrom(wire.Offer(load_stage="loading", load_fraction=worker.load_fraction))
        elif model.pulling:
            done, total, offer.load_stage = model.progress
            offer.state, offer.pulled_bytes = wire.OFFER_STATE_PULLING, done
            if total:
                offer.pull_total_bytes, offer.load_fraction = total, done / total
        else:
            offer.state = wire.OFFER_STATE_ON_DISK if model.files else wire.OFFER_STATE_ABSENT
            offer.displaces.extend(self._loader.displaced_by(model) if offer.fits else ())
        return offer

    def _supervise(self, model: StoredModel) -> WorkerSupervisor:
        settings = self._settings
        if not model.files:
            raise RunnerError(f"the files of {model.spec.name} are gone: pull it again")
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
        return WorkerSupervisor(self._launcher, config, self._desired, stall_timeout, self._changed)

    def _joined(self, coordinators: frozenset[Endpoint]) -> None:
        self._update(replace(self._desired, coordinators=coordinators))

    def _update(self, desired: DesiredState) -> None:
        self._desired = desired
        for worker in self._workers.values():
            worker.update(desired)
        self._changed()
