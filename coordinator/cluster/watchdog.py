"""All that depends on time passing: silent and stalled workers, waits, keep-alives."""

import asyncio
import logging
import time
from dataclasses import dataclass

from coordinator.cluster.dispatcher import Dispatcher
from coordinator.cluster.loading import Loader
from coordinator.cluster.members import Worker
from coordinator.cluster.membership import Membership
from coordinator.cluster.probes import start_probes
from coordinator.cluster.registry import Registry
from coordinator.cluster.request_state import UnaryRequest
from coordinator.settings import Settings
from tutti_proto.transport import HEARTBEAT_SECONDS

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
# gRPC's pings notice a frozen process sooner. This catches one whose transport still answers.
SILENCE_SECONDS = 8 * HEARTBEAT_SECONDS


@dataclass
class Watchdog:
    settings: Settings
    registry: Registry
    dispatcher: Dispatcher
    members: Membership
    loader: Loader

    async def run(self) -> None:
        period = max(min(_TICK_SECONDS, self.settings.keep_alive / 2), 0.01)
        while True:
            before = time.monotonic()
            await asyncio.sleep(period)
            # Time for which this process was itself frozen or asleep counts against no one.
            seconds = min(time.monotonic() - before, 2 * _TICK_SECONDS)
            try:
                self._tick(seconds)
            except Exception:
                log.exception("the watchdog failed in one round")

    def _tick(self, seconds: float) -> None:
        for state in self.dispatcher.requests.values():
            state.tick(seconds)
        for pool in list(self.registry.pools.values()):
            for worker in list(pool.workers.values()):
                self._check_worker(worker, seconds)
                pool.review(worker)
            start_probes(pool)
            self.dispatcher.dispatch(pool)
            self.loader.check(pool, seconds)
        self.registry.prune()

    def _check_worker(self, worker: Worker, seconds: float) -> None:
        worker.refusing = False
        worker.silent_seconds += seconds
        if worker.load.running or worker.load.waiting:
            worker.stuck_seconds += seconds
        if worker.silent_seconds >= SILENCE_SECONDS and not self._may_be_sending(worker):
            self.members.drop_worker(worker, f"no heartbeat for {worker.silent_seconds:.0f} s")
        elif worker.stuck_seconds >= self.settings.stall_timeout and not worker.stalled:
            # Its stream stays open: dropped, it would rejoin and look healthy.
            worker.stalled = True
            fields = {"node": worker.node, "model": worker.model, "requests": len(worker.assigned)}
            log.warning("a worker makes no progress", extra={"fields": fields})
            self.dispatcher.evacuate(worker, "stalled")

    def _may_be_sending(self, worker: Worker) -> bool:
        """Heartbeats wait behind a large rendering or batch of embeddings on a slow network."""
        unary = any(isinstance(state, UnaryRequest) for state in worker.assigned.values())
        return unary and worker.silent_seconds < self.settings.stall_timeout
