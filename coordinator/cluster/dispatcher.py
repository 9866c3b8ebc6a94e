"""Moves each request from the queue to a worker, to another if need be, and to its end.

Until it ends, a request is in one queue or on one worker. An exception while one is handled ends
that request alone, with an error.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from coordinator.cluster.affinity import Affinity
from coordinator.cluster.members import Worker
from coordinator.cluster.peers import Peers
from coordinator.cluster.pool import WorkerPool
from coordinator.cluster.probes import record_transfer
from coordinator.cluster.registry import Registry
from coordinator.cluster.request_state import ClusterRequest
from coordinator.cluster.routing import PREFILL_SPEED
from coordinator.cluster.transcript import unreadable_call
from coordinator.errors import ApiError
from coordinator.metrics import Metrics
from coordinator.usage import UsageLog
from tutti_proto import generation_pb2 as pb
from tutti_proto.cluster_pb2 import WorkerReport

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        registry: Registry,
        affinity: Affinity,
        metrics: Metrics,
        usage: UsageLog,
        queue_limit: int,
    ) -> None:
        self.requests: dict[str, ClusterRequest] = {}
        self._registry = registry
        self._affinity = affinity
        self._metrics = metrics
        self._usage = usage
        self._queue_limit = queue_limit

    def register(self, state: ClusterRequest) -> None:
        self.requests[state.id] = state
        state.on_cancel = self.abort

    def enqueue(self, state: ClusterRequest) -> None:
        pool = self._registry.pool(state.model)
        if state.request.task == pb.TASK_RENDER and (worker := pool.choose(state)):
            self._assign(state, worker, pool)
            return
        pool.queue.add(state)
        self.dispatch(pool)
        while pool.queue.is_over(self._queue_limit):
            seconds = pool.retry_after()
            message = f"The queue for {pool.model!r} is full. Try again in {seconds} s."
            error = ApiError(429, message, code="queue_full", retry_after=seconds)
            self._fail(pool.queue.to_shed(state), error)

    def respell(self, pool: WorkerPool) -> None:
        """Requests that came before their model's first node may spell its name otherwise."""
        for state in list(pool.queue):
            with self._isolated(state):
                if not (name := self._registry.spelling(pool.model)):
                    return
                pool.queue.remove(state)
                state.request.model = state.model = name
                state.caller.check_model(name)
                self.enqueue(state)

    def dispatch(self, pool: WorkerPool) -> None:
        """Fill free slots: first with draining workers' replies, then from the queue."""
        for worker, state in [(w, each) for w in pool.draining for each in w.assigned.values()]:
            if not pool.free:
                return
            if target := pool.choose(state, state.context_wanted()):
                with self._isolated(state):
                    self._take_back(state, worker, cancel=True)
                    self._metrics.failovers.labels(pool.model, "drain").inc()
                    self._assign(state, target, pool)
        while pool.free and pool.queue:
            choice = next(((s, w) for s in pool.queue if (w := pool.choose(s)) is not None), None)
            if choice is None:
                return
            with self._isolated(choice[0]):
                pool.queue.remove(choice[0])
                self._assign(*choice, pool)

    def _assign(self, state: ClusterRequest, worker: Worker, pool: WorkerPool) -> None:
        speed = worker.load.prefill_speed or PREFILL_SPEED
        plan, holders = Peers(state, pool.transferring).choose(worker, speed), [worker.node]
        state.request.ClearField("cache_peer")
        if plan.source:
            state.request.cache_peer.CopyFrom(plan.peer(pool.cache_transfer == "always"))
            if plan.source_seconds is not None:
                plan.source.backlog += state.prefixes.uncached_on(plan.source.node)
                holders.append(plan.source.node)
        worker.assign(state, plan.source)
        if not state.nodes:
            self._metrics.queue_wait.labels(pool.model).observe(time.monotonic() - state.arrived)
        state.nodes.append(worker.node)
        state.unserved_seconds = 0.0
        worker.backlog += plan.tokens
        self._affinity.record(state.prefixes, *holders)
        pool.review(worker)

    def receive(self, worker: Worker, report: WorkerReport) -> None:
        worker.silent_seconds = 0.0
        changed = report.HasField("load")
        for transfer in report.transfers:
            record_transfer(self._registry.pool(worker.model), worker, transfer, self._metrics)
        for update in report.updates:
            state = worker.assigned.get(update.id)
            if state is None:
                continue
            try:  # not `_isolated`, which is slower, since this runs for every token
                worker.generated_tokens += len(update.tokens)
                state.receive(update)
                if end := update.WhichOneof("end"):
                    changed = True
                    self._end(state, worker, update, end)
            except Exception as error:
                changed = True
                self._fail(state, error)
        if changed:
            if report.HasField("load"):
                worker.observe(report.load)
            pool = self._registry.pool(worker.model)
            pool.review(worker)
            self.dispatch(pool)

    def _end(self, state: ClusterRequest, worker: Worker, update: pb.Update, end: str) -> None:
        pool = self._registry.pool(worker.model)
        worker.refusing = end == "busy"
        if end not in ("busy", "failure"):
            worker.release(state, cancel=False)
            if end == "finish":
                pool.learn(update.finish.completion_tokens, time.monotonic() - state.arrived)
            self._close(state, state.complete(update), update.embeddings.prompt_tokens)
            return
        self._take_back(state, worker, cancel=False)
        kind, message = update.failure.kind, update.failure.message
        field = update.failure.field or None
        if kind == pb.FAILURE_KIND_UNREADABLE_CALL:
            raise unreadable_call(message)
        if kind == pb.FAILURE_KIND_INVALID:
            # Another worker has accepted a resumed reply, so this one may just be older.
            state.avoid.add(worker.id)
            if not (state.request.HasField("resume") and pool.can_serve(state)):
                raise ApiError(400, message, field=field)
        elif kind == pb.FAILURE_KIND_TOO_LONG:
            state.min_context = worker.context + 1
            if not pool.can_serve(state):
                raise ApiError(400, message, field=field, code="context_length_exceeded")
        elif end == "failure":
            state.avoid.add(worker.id)
            if not pool.can_serve(state):
                raise ApiError(500, message, code="worker_failed")
            return self._retry(state, pool, "fault")
        state.nodes.pop()
        pool.queue.requeue(state)

    def evacuate(self, worker: Worker, cause: str) -> None:
        """Move everything off a worker that has left its pool or is marked as stalled."""
        pool = self._registry.pool(worker.model)
        pool.review(worker)
        for state in list(worker.assigned.values()):
            with self._isolated(state):
                self._take_back(state, worker, cancel=True)
                self._retry(state, pool, "drain" if worker.load.draining else cause)
        self.dispatch(pool)

    def _take_back(self, state: ClusterRequest, worker: Worker, *, cancel: bool) -> None:
        # One that is still fetching or has refused it holds no more than before.
        computed = cancel and state.request.id not in worker.fetching
        worker.release(state, cancel=cancel)
        state.interrupt()
        if computed:
            state.prefixes.cached[worker.node] = state.prefixes.tokens

    def _retry(self, state: ClusterRequest, pool: WorkerPool, cause: str) -> None:
        if cause != "drain":
            state.retries += 1
            state.retries_without_progress += 1
        if state.out_of_retries:
            message = (
                f"{state.retries} workers in turn failed while they had this request, so it is "
                f"not tried again. See the logs on {', '.join(dict.fromkeys(state.nodes))}."
            )
            raise ApiError(502, message, code="worker_lost")
        self._metrics.failovers.labels(pool.model, cause).inc()
        pool.queue.requeue(state)

    def abort(self, state: ClusterRequest, error: Exception | None = None) -> None:
        """End a request wherever it is, and refill its slot. With no error, its caller has gone."""
        had_slot = state.worker is not None
        self._fail(state, error)
        if had_slot:
            self.dispatch(self._registry.pool(state.model))

    @contextmanager
    def _isolated(self, state: ClusterRequest) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(state, error)

    def _fail(self, state: ClusterRequest, error: Exception | None) -> None:
        if error is not None and not isinstance(error, ApiError):
            log.error("a request failed", exc_info=error, extra={"fields": {"id": state.id}})
            error = ApiError(500, "The coordinator failed on this request. See its log.")
        if state.on_cancel is None:
            return
        if pool := self._registry.pools.get(state.model):
            pool.queue.remove(state)
            if state.worker is not None:
                worker = pool.workers[state.worker.node]
                worker.release(state, cancel=True)
                pool.review(worker)
        state.abort(error)
        self._close(state, "cancelled" if error is None else error.code or f"error_{error.status}")

    def _close(self, state: ClusterRequest, outcome: str, embedded: int = 0) -> None:
        """`embedded` is the tokens of the inputs that were embedded or reranked."""
        state.on_cancel = None
        del self.requests[state.id]
        fields: dict[str, Any] = state.describe() | {"outcome": outcome}
        if embedded:
            fields["prompt_tokens"] = embedded
            self._metrics.prompt_tokens.labels(state.model).inc(embedded)
        if prompt := fields.get("prompt_tokens"):  # a worker took it, however it has ended
            rest = fields.get("cached_tokens", 0), fields.get("completion_tokens", 0)
            self._usage.count(state.caller, state.model, fields["trace_id"], prompt, *rest)
        # An error's traceback may keep the state for long, so it must not keep the input.
        state.request = pb.Request()
        if not self._registry.known(state.model):
            fields["model"] = ""  # a client's text, which may become neither a label nor a log
        self._metrics.requests.labels(fields["model"], outcome).inc()
        log.info("request", extra={"fields": fields})
