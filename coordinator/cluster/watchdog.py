"""All that depends on time passing: silent and stalled workers, waits, keep-alives."""

import asyncio
import logging
import time

from coordinator.cluster.dispatcher import Dispatcher
from coordinator.cluster.loading import Search
from coordinator.cluster.membership import Membership
from coordinator.cluster.pool import Pool
from coordinator.cluster.registry import Registry
from coordinator.cluster.ticket import Ticket
from coordinator.cluster.worker import Worker
from coordinator.errors import ApiError
from coordinator.settings import Settings
from tutti_proto.transport import HEARTBEAT_SECONDS

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
# gRPC's pings notice a frozen process sooner. This catches one whose transport still answers.
SILENCE_SECONDS = 8 * HEARTBEAT_SECONDS


class Watchdog:
    def __init__(
        self, settings: Settings, registry: Registry, dispatcher: Dispatcher, members: Membership
    ) -> None:
        self._settings = settings
        self._registry = registry
        self._dispatcher = dispatcher
        self._members = members
        self._searches: dict[str, Search] = {}

    async def run(self) -> None:
        period = max(min(_TICK_SECONDS, self._settings.keep_alive / 2), 0.01)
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
        for ticket in self._dispatcher.tickets.values():
            ticket.tick(seconds)
        for pool in list(self._registry.pools.values()):
            for worker in list(pool.workers.values()):
                self._check_worker(worker, seconds)
                pool.review(worker)
            self._dispatcher.dispatch(pool)
            self.check_queue(pool, seconds)
        self._registry.prune()

    def _check_worker(self, worker: Worker, seconds: float) -> None:
        worker.refusing = False
        worker.silent_seconds += seconds
        if worker.load.running or worker.load.waiting:
            worker.stuck_seconds += seconds
        if worker.silent_seconds >= SILENCE_SECONDS:
            self._members.drop_worker(worker, f"no heartbeat for {SILENCE_SECONDS:g} s")
        elif worker.stuck_seconds >= self._settings.stall_timeout and not worker.stalled:
            # Its stream stays open: dropped, it would rejoin and look healthy.
            worker.stalled = True
            fields = {"node": worker.node, "model": worker.model, "requests": len(worker.tickets)}
            log.warning("a worker makes no progress", extra={"fields": fields})
            self._dispatcher.evacuate(worker, "stalled")

    def check_queue(self, pool: Pool, seconds: float = 0.0) -> None:
        """Find a worker for requests that none could take, and end those that wait in vain."""
        served = bool(pool.queue) and any(worker.serving for worker in pool.workers.values())
        stranded = [t for t in pool.queue if not (served and (not t.picky or pool.can_serve(t)))]
        if not stranded:
            self._searches.pop(pool.model, None)
            return
        search = self._searches.setdefault(pool.model, Search())
        search.advance(pool.model, self._registry)
        if search.under_way:
            return
        for ticket in stranded:
            ticket.stranded_seconds += seconds
            if error := self._verdict(ticket, pool, search):
                self._dispatcher.abort(ticket, error)
        if not pool.queue:
            del self._searches[pool.model]

    def _verdict(self, ticket: Ticket, pool: Pool, search: Search) -> ApiError | None:
        timeout = self._settings.queue_timeout
        if not self._registry.known(pool.model):
            if self._registry.starting():
                return None
            return self._registry.unknown(pool.model, pool.model)
        if search.hopeless and time.monotonic() - pool.last_departure > timeout:
            message = f"The model {pool.model!r} cannot be loaded. {search.explanation()}"
            return ApiError(503, message, code="model_load_failed")
        if ticket.stranded_seconds < timeout:
            return None
        lost = f"The worker on {ticket.nodes[-1]} was lost. " if ticket.nodes else ""
        cure = search.explanation() or "Start a node that serves it, or resume a drained one."
        if ticket.only_node:
            cure = "The request was pinned to that node by X-Tutti-Node."
        elif pool.serving():
            cure = "Those that run have too small a --context for it, or other weights."
        message = f"{lost}No worker of {pool.model!r} was available within {timeout:g} s. {cure}"
        return ApiError(503, message, code="no_worker", retry_after=5)
