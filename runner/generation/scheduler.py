"""Runs one loaded model's requests, whichever coordinator they came from."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from runner.engines.interface import Engine
from runner.generation.embedding import Embedding
from runner.generation.failures import failure_of
from runner.generation.input_processor import InputProcessor
from runner.generation.model import LoadedModel
from runner.generation.request_state import RequestState
from runner.generation.speed import Speed
from runner.models.profile import Profile
from tutti_proto import cluster_pb2
from tutti_proto import generation_pb2 as pb

Outbox = Callable[[list[pb.Update]], None]

# Seconds; faster steps share a message. On a CPU, each message stops all of the compute threads.
_SEND_EVERY, _SEND_EVERY_ON_CPU = 0.01, 0.05
_MIN_WAITING = 4  # the waiting line is half of the slots, and at least this
_MAX_RENDERS = 64
_PREPARERS = 4  # so that one slow schema or prompt does not hold up the next request
# A step retakes the GIL after each native call, and would wait 5 ms each time for a preparer.
_GIL_PATIENCE = 0.0002


@dataclass(eq=False)
class _Ticket:
    outbox: Outbox
    id: int
    renders: bool
    cancelled: bool = False


class Scheduler:
    """`run` belongs to the engine's thread. Every other method may be called from any."""

    def __init__(self, engine: Engine, profile: Profile) -> None:
        self.draining = False
        self._engine = engine
        self._admission = InputProcessor(LoadedModel(engine, profile))
        self._places = engine.slots + max(_MIN_WAITING, engine.slots // 2)
        self._preparers = ThreadPoolExecutor(_PREPARERS, "prepare")

        self._changed = threading.Condition()  # guards the next five
        self._tickets: dict[tuple[Outbox, int], _Ticket] = {}
        self._waiting: dict[_Ticket, RequestState] = {}
        self._new_embeddings: list[tuple[_Ticket, Embedding]] = []
        self._attention = False  # the engine's thread has something to pick up
        self._stopped = False

        self._running: dict[_Ticket, RequestState] = {}
        self._embeddings: deque[tuple[_Ticket, Embedding]] = deque()
        self._send_at = 0.0
        self._send_every = _SEND_EVERY_ON_CPU if engine.device == "CPU" else _SEND_EVERY
        self._steps = self._backlog = 0
        self._prefill, self._decode = Speed(), Speed()

    def submit(self, request: pb.Request, outbox: Outbox) -> None:
        ticket = _Ticket(outbox, request.id, request.task == pb.TASK_RENDER)
        with self._changed:
            self.cancel(outbox, request.id)
            alike = sum(other.renders == ticket.renders for other in self._tickets.values())
            room = _MAX_RENDERS if ticket.renders else self._places
            if alike < room and not (self.draining or self._stopped):
                self._tickets[outbox, request.id] = ticket
                self._preparers.submit(self._prepare, ticket, request)
                return
        outbox([pb.Update(id=request.id, busy=pb.Busy())])

    def cancel(self, outbox: Outbox, request_id: int) -> None:
        with self._changed:
            if ticket := self._tickets.pop((outbox, request_id), None):
                ticket.cancelled = True
                self._waiting.pop(ticket, None)
                self._wake()

    def cancel_all(self, outbox: Outbox) -> None:
        with self._changed:
            for owner, request_id in list(self._tickets):
                if owner == outbox:
                    self.cancel(outbox, request_id)

    def load(self) -> cluster_pb2.Load:
        with self._changed:
            taken = sum(not ticket.renders for ticket in self._tickets.values())
            running = len(self._running) + len(self._embeddings)
            queued = sum(len(job.tokens) for job in self._waiting.values())
        return cluster_pb2.Load(
            running=running,
            waiting=max(0, taken - running),
            prefill_backlog=self._backlog + queued,
            prefill_speed=self._prefill.per_second,
            decode_speed=self._decode.per_second,
            steps=self._steps,
            draining=self.draining,
        )

    def stop(self) -> None:
        """End `run`. Replies are left unfinished, for their coordinators to move elsewhere."""
        with self._changed:
            self._stopped = True
            self._wake()

    def run(self) -> None:
        sys.setswitchinterval(_GIL_PATIENCE)
        try:
            while not self._stopped:
                if self._attention or not (self._running or self._embeddings):
                    self._pick_up()
                if self._running:
                    self._step()
                if self._embeddings:
                    self._embed()
        finally:
            self.stop()
            self._preparers.shutdown(cancel_futures=True)

    def _wake(self) -> None:
        self._attention = True
        self._changed.notify()

    def _prepare(self, ticket: _Ticket, request: pb.Request) -> None:
        if ticket.cancelled:
            return
        work: RequestState | Embedding | None = None
        updates = []
        try:
            if request.task == pb.TASK_RENDER:
                updates = [pb.Update(id=ticket.id, rendered=self._admission.render(request))]
            elif request.task == pb.TASK_EMBED:
                work = self._admission.embedding(request)
            else:
                accepted, job = self._admission.job(request)
                updates = [pb.Update(id=ticket.id, accepted=accepted), *job.take_news()]
                work = None if job.next.done else job
        except BaseException as error:  # a Rust panic too, or the request would never be answered
            updates = [pb.Update(id=ticket.id, failure=failure_of(error))]
        with self._changed:
            if ticket.cancelled:
                return
            if isinstance(work, RequestState):
                self._waiting[ticket] = work
            elif work:
                self._new_embeddings.append((ticket, work))
            else:
                self._release(ticket)
            if updates:
                ticket.outbox(updates)
            self._wake()

    def _release(self, ticket: _Ticket) -> None:
        """Give up a request's place. Done before its end is sent, so the next one finds room."""
        with self._changed:
            if not ticket.cancelled:
                del self._tickets[ticket.outbox, ticket.id]
            self._attention = True

    def _pick_up(self) -> None:
        with self._changed:
            if not (self._running or self._embeddings):
                self._backlog = 0
                self._changed.wait_for(lambda: self._attention)
            self._attention = False
            dropped = [self._running.pop(t) for t in list(self._running) if t.cancelled]
            free = self._engine.slots - len(self._running)
            added = {t: self._waiting.pop(t) for t in list(self._waiting)[:free]}
            self._running |= added
            self._embeddings += self._new_embeddings
            self._new_embeddings.clear()
        for job in dropped:
            self._engine.drop(job)
        if added:
            self._send()  # the next step may be a long one
        for job in added.values():
            self._engine.add(job)
        self._backlog = self._engine.prefill_backlog

    def _step(self) -> None:
        # One reply stands for all: a step may give it several tokens, guessed or forced.
        watched = next(iter(self._running.values())).tokens
        began, before = time.perf_counter(), len(watched)
        report = self._engine.step()
        now = time.perf_counter()
        self._steps += 1
        if report.prefilled:
            self._prefill.observe(report.prefilled, now - began)
        elif report.decoded:
            self._decode.observe(max(1, len(watched) - before), now - began)
        self._backlog = self._engine.prefill_backlog
        if now >= self._send_at or self._backlog:
            self._send()
            return
        for job in self._running.values():
            if job.news.urgent:
                self._send()
                return

    def _send(self) -> None:
        self._send_at = time.perf_counter() + self._send_every
        batches: dict[Outbox, list[pb.Update]] = {}
        for ticket, job in list(self._running.items()):
            if not ticket.cancelled and (updates := job.take_news()):
                batches.setdefault(ticket.outbox, []).extend(updates)
            if job.next.done:
                del self._running[ticket]
                self._release(ticket)
        for outbox, updates in batches.items():
            outbox(updates)

    def _embed(self) -> None:
        ticket, embedding = self._embeddings[0]
        answer = None
        if not ticket.cancelled:
            began, before = time.perf_counter(), embedding.backlog
            answer = embedding.step(self._engine)
            self._prefill.observe(before - embedding.backlog, time.perf_counter() - began)
            self._steps += 1
        if answer or ticket.cancelled:
            self._embeddings.popleft()
            self._release(ticket)
        else:
            self._embeddings.rotate(-1)
        self._backlog = sum(other.backlog for _, other in self._embeddings)
        if answer:
            ticket.outbox([answer])
