"""Loads and unloads a node's models: making room, taking turns, and idle timeouts.

A load that fails leaves the node with the models that it had.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from runner.errors import RunnerError
from runner.models.external import OLLAMA
from runner.node.control import NoRoomYet
from runner.node.memory import MemoryBudget
from runner.node.messages import Ready
from runner.node.model_store import ModelStore, StoredModel
from runner.node.tasks import in_background
from runner.node.worker_supervisor import Unloaded, WorkerSupervisor
from tutti_proto.transport import TURN_SECONDS

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_OLLAMA_HINT = " (only Ollama reads some of its GGUFs: serve the model from a card or a repo)"


@dataclass
class Loader:
    store: ModelStore
    workers: dict[str, WorkerSupervisor]
    memory: MemoryBudget
    supervise: Callable[[StoredModel], WorkerSupervisor]
    is_draining: Callable[[], bool]
    changed: Callable[[], None]
    drain_timeout: float
    awaiting_turn: list[str] = field(default_factory=list)
    has_loaded: bool = False  # any model, at any time
    _making_room: asyncio.Lock = field(default_factory=asyncio.Lock)  # first come, first served

    async def start(self, name: str) -> Ready | None:
        """Load a model beside the others, whatever it needs. Raises RunnerError."""
        return await self._loaded(name, self.workers.get(name) or self._launch(name))

    async def load(self, name: str, preempt: bool) -> WorkerSupervisor:
        """Load a model in the place of others, if need be. Raises RunnerError."""
        worker = self.workers.get(name)
        evicted: dict[str, WorkerSupervisor] = {}
        try:
            if not worker or worker.is_stopping:
                await self._check(self.store.get(name))
                if not preempt and self.awaiting_turn:
                    raise NoRoomYet(f"{self.awaiting_turn[0]} is waiting for its turn")
                with self.queued(name) if preempt else nullcontext():
                    async with self._making_room:
                        worker = await self._launch_when_room(name, preempt, evicted)
            await self._loaded(name, worker)
        except RunnerError as error:
            if not (isinstance(error, NoRoomYet) or self.is_draining()):
                await self._bring_back(evicted)
            raise
        return worker

    async def restart(self, name: str, old: WorkerSupervisor, room: int) -> None:
        """Load a model in the `room` that its old worker has left, and more if it has grown."""
        if self.store.get(name).need > room:
            await self.load(name, preempt=True)
        else:
            await self.start(name)
        if worker := self.workers.get(name):
            worker.keep_alive = old.keep_alive

    async def unload(self, name: str, *, finish_replies: bool = False) -> None:
        """With `finish_replies`, those that cannot move take as long as they need."""
        if worker := self.workers.get(name):
            await worker.stop(None if finish_replies else self.drain_timeout)
            self._forget(name, worker)

    async def unload_when_idle(self, default: float | None) -> None:
        """Runs until cancelled."""
        async with asyncio.TaskGroup() as unloads:
            while True:
                for name, worker in self.workers.items():
                    if not worker.is_stopping and worker.seconds_left(default) <= 0:
                        log.info("unloading %s, which is idle", name)
                        # A request may have come since the last heartbeat.
                        unloads.create_task(self.unload(name, finish_replies=True))
                await asyncio.sleep(_POLL_SECONDS)

    @contextmanager
    def queued(self, name: str) -> Iterator[None]:
        """Meanwhile the model counts as loading, so that its requests wait."""
        self.awaiting_turn.append(name)
        self.changed()
        try:
            yield
        finally:
            self.awaiting_turn.remove(name)
            self.changed()

    def displaced_by(self, model: StoredModel) -> list[str]:
        """The models that would be unloaded to make room for it, once they are idle."""
        missing, names = self._room_for(model) - self.memory.free, []
        for name in sorted(self.workers, key=lambda name: self.workers[name].last_used):
            if missing > 0:
                names.append(name)
                missing -= self.store.get(name).need
        return names

    async def _check(self, model: StoredModel) -> None:
        """All that can be told before anything is unloaded for it."""
        self.memory.check_fit(model)
        try:
            await in_background(model.check_files)
        except RunnerError as error:
            model.error = str(error)
            self.changed()
            raise
        self.memory.check_fit(model)
        if model.has_just_failed and self.displaced_by(model):
            raise RunnerError(f"cannot load {model.spec.name}: {model.error}")

    def _room_for(self, model: StoredModel) -> int:
        # A model that the operator named may need all of the memory, and more.
        return min(model.need, self.memory.total)

    async def _launch_when_room(
        self, name: str, preempt: bool, evicted: dict[str, WorkerSupervisor]
    ) -> WorkerSupervisor:
        while not self.is_draining():
            if worker := self.workers.get(name):
                if not worker.is_stopping:
                    return worker
                await self.unload(name, finish_replies=True)  # whoever stopped it set the limit
                continue
            need = self._room_for(self.store.get(name))
            if self.memory.free >= need:
                return self._launch(name)
            evictable = self._evictable(preempt)
            if self.memory.free + sum(self.store.get(each).need for each in evictable) >= need:
                other = self.workers[evictable[0]]
                log.info("unloading %s to make room for %s", evictable[0], name)
                if not other.is_stopping:
                    evicted[evictable[0]] = other
                await self.unload(evictable[0], finish_replies=other.is_stopping)
            elif preempt:
                await asyncio.sleep(_POLL_SECONDS)
            else:
                raise NoRoomYet(f"{name} fits only once a model that is in use is idle")
        raise RunnerError("this node is draining: resume it first")

    def _evictable(self, preempt: bool) -> list[str]:
        """Least recently used first: the idle, and with `preempt` those that had their turn."""
        workers, turn_began = self.workers, time.monotonic() - TURN_SECONDS
        names = [
            name
            for name, worker in workers.items()
            if worker.is_idle or (preempt and worker.first_ready <= turn_began)
        ]
        return sorted(names, key=lambda name: workers[name].last_used)

    async def _bring_back(self, evicted: dict[str, WorkerSupervisor]) -> None:
        """Those whose room nothing else has taken, most recently used first."""
        for name, old in reversed(evicted.items()):
            try:
                if name not in self.workers and not self.displaced_by(self.store.get(name)):
                    log.info("loading %s again", name)
                    worker = self._launch(name)
                    worker.keep_alive = old.keep_alive
                    await self._loaded(name, worker)
            except RunnerError as error:
                log.error("%s", error)

    def _launch(self, name: str) -> WorkerSupervisor:
        model = self.store.get(name)
        worker = self.workers[name] = self.supervise(model)
        model.error = ""
        self.changed()
        return worker

    async def _loaded(self, name: str, worker: WorkerSupervisor) -> Ready | None:
        model = self.store.get(name)
        try:
            await worker.loaded()
        except RunnerError as error:
            self._forget(name, worker)
            if isinstance(error, Unloaded):
                raise
            hint = _OLLAMA_HINT if model.spec.program == OLLAMA else ""
            model.error, model.failed_at = worker.error + hint, time.monotonic()
            raise RunnerError(f"{error}{hint}") from None
        if worker.ready:
            model.info, self.has_loaded = worker.ready.info, True
            self.changed()
        return worker.ready

    def _forget(self, name: str, worker: WorkerSupervisor) -> None:
        if self.workers.get(name) is worker:
            del self.workers[name]
        self.changed()
