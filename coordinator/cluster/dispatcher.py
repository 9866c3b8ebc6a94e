"""Each request's way: into the queue, to a worker, to another if need be, and out."""

import logging
import time

from coordinator.cluster.affinity import Affinity
from coordinator.cluster.pool import Pool
from coordinator.cluster.registry import Registry
from coordinator.cluster.ticket import Ticket
from coordinator.cluster.worker import Worker
from coordinator.errors import ApiError
from coordinator.metrics import Metrics
from tutti_proto.cluster_pb2 import WorkerReport
from tutti_proto.generation_pb2 import (
    FAILURE_KIND_INVALID,
    FAILURE_KIND_TOO_LONG,
    TASK_RENDER,
    Failure,
    Update,
)

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self, registry: Registry, affinity: Affinity, metrics: Metrics, queue_limit: int
    ) -> None:
        self.tickets: dict[str, Ticket] = {}
        self._registry = registry
        self._affinity = affinity
        self._metrics = metrics
        self._queue_limit = queue_limit

    def register(self, ticket: Ticket) -> None:
        self.tickets[ticket.id] = ticket
        ticket.on_cancel = self.abort

    def enqueue(self, ticket: Ticket) -> None:
        pool = self._registry.pool(ticket.model)
        if ticket.request.task == TASK_RENDER and (worker := pool.choose(ticket)):
            self._place(ticket, worker, pool)
            return
        pool.queue.add(ticket)
        self.dispatch(pool)
        while pool.queue.is_over(self._queue_limit):
            seconds = pool.retry_after()
            message = f"The queue for {pool.model!r} is full. Try again in {seconds} s."
            error = ApiError(429, message, code="queue_full", retry_after=seconds)
            self.abort(pool.queue.least_deserving(ticket), error)

    def dispatch(self, pool: Pool) -> None:
        """Fill free slots: first with draining workers' replies, then from the queue."""
        for ticket in [each for worker in pool.draining for each in worker.tickets.values()]:
            if not pool.free:
                return
            if target := pool.choose(ticket, ticket.context_wanted()):
                self._take_back(ticket, cancel=True)
                self._metrics.failovers.labels(pool.model, "drain").inc()
                self._place(ticket, target, pool)
        while pool.free and pool.queue:
            choices = ((ticket, pool.choose(ticket)) for ticket in pool.queue)
            choice = next(((t, worker) for t, worker in choices if worker is not None), None)
            if choice is None:
                return
            pool.queue.remove(choice[0])
            self._place(*choice, pool)

    def _place(self, ticket: Ticket, worker: Worker, pool: Pool) -> None:
        if not ticket.nodes:
            self._metrics.queue_wait.labels(pool.model).observe(time.monotonic() - ticket.arrived)
        ticket.nodes.append(worker.node)
        ticket.stranded_seconds = 0.0
        worker.send(ticket, ticket.next_request())
        worker.backlog += ticket.prefixes.uncached_on(worker.node)
        self._affinity.record(ticket.prefixes, worker.node)
        pool.review(worker)

    def receive(self, worker: Worker, report: WorkerReport) -> None:
        worker.silent_seconds = 0.0
        tickets = worker.tickets
        changed = False
        for update in report.updates:
            ticket = tickets.get(update.id)
            if ticket is None:
                continue
            try:
                ticket.receive(update)
                if end := update.WhichOneof("end"):
                    changed = True
                    self._end(ticket, worker, update, end)
            except ApiError as error:
                self.abort(ticket, error)
        if report.HasField("load"):
            changed = True
            worker.observe(report.load)
        if changed:
            pool = self._registry.pool(worker.model)
            pool.review(worker)
            self.dispatch(pool)

    def _end(self, ticket: Ticket, worker: Worker, update: Update, end: str) -> None:
        pool = self._registry.pool(worker.model)
        worker.refusing = end == "busy"
        if end == "busy":
            ticket.nodes.pop()
            self._take_back(ticket, cancel=False)
            pool.queue.give_back(ticket)
        elif end == "failure":
            self._take_back(ticket, cancel=False)
            self._handle_failure(ticket, worker, update.failure, pool)
        else:
            outcome = ticket.complete(update)
            worker.release(ticket, cancel=False)
            if end == "finish":
                pool.learn(update.finish.completion_tokens, time.monotonic() - ticket.arrived)
            self._close(ticket, outcome)

    def _handle_failure(self, ticket: Ticket, worker: Worker, failure: Failure, pool: Pool) -> None:
        """Queue the request for a worker that may do better, or raise its error."""
        field = failure.field or None
        if failure.kind == FAILURE_KIND_INVALID:
            raise ApiError(400, failure.message, field=field)
        if failure.kind == FAILURE_KIND_TOO_LONG:
            ticket.min_context = worker.context + 1
            if not pool.can_serve(ticket):
                raise ApiError(400, failure.message, field=field, code="context_length_exceeded")
            ticket.nodes.pop()
            pool.queue.give_back(ticket)
            return
        ticket.avoid.add(worker)
        if not pool.can_serve(ticket):
            raise ApiError(500, failure.message, code="worker_failed")
        self._retry(ticket, pool, "fault")

    def evacuate(self, worker: Worker, cause: str) -> None:
        """Move everything off a worker that has left its pool or is marked as stalled."""
        pool = self._registry.pool(worker.model)
        pool.review(worker)
        for ticket in list(worker.tickets.values()):
            self._take_back(ticket, cancel=True)
            self._retry(ticket, pool, "drain" if worker.draining else cause)
        self.dispatch(pool)

    def _take_back(self, ticket: Ticket, *, cancel: bool) -> None:
        assert ticket.worker is not None
        ticket.interrupt()
        ticket.worker.release(ticket, cancel=cancel)

    def _retry(self, ticket: Ticket, pool: Pool, cause: str) -> None:
        if cause != "drain":
            ticket.losses += 1
            ticket.losses_in_place += 1
        if ticket.out_of_tries:
            message = (
                f"{ticket.losses} workers in turn failed while they had this request, so it is "
                f"not tried again. See the logs on {', '.join(dict.fromkeys(ticket.nodes))}."
            )
            self.abort(ticket, ApiError(502, message, code="worker_lost"))
        else:
            self._metrics.failovers.labels(pool.model, cause).inc()
            pool.queue.give_back(ticket)

    def abort(self, ticket: Ticket, error: ApiError | None = None) -> None:
        """End a request wherever it is. Without an error, its caller has gone."""
        if ticket.on_cancel is None:
            return
        ticket.abort(error)
        self._close(ticket, "cancelled" if error is None else error.code or f"error_{error.status}")
        pool = self._registry.pools.get(ticket.model)
        if pool is None:
            return
        pool.queue.remove(ticket)
        if (worker := ticket.worker) is not None:
            worker.release(ticket, cancel=True)
            pool.review(worker)
            self.dispatch(pool)

    def _close(self, ticket: Ticket, outcome: str) -> None:
        ticket.on_cancel = None
        del self.tickets[ticket.id]
        fields = ticket.describe() | {"outcome": outcome}
        if not self._registry.known(ticket.model):
            fields["model"] = ""  # a client's text, which may become neither a label nor a log
        self._metrics.requests.labels(fields["model"], outcome).inc()
        log.info("request", extra={"fields": fields})
