"""Copies sequences from the device to the store, a block at a time between steps."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from runner.engines.interface import Engine
from runner.scheduler.tiers.blocks import Block, block_ranges
from runner.scheduler.tiers.store import CacheStore, StoredPrefix

if TYPE_CHECKING:
    from runner.scheduler.prefix_cache import CachedSequence

log = logging.getLogger(__name__)

MIN_SAVED = 256  # tokens; a shorter text is read again about as fast
_IDLE_SECONDS = 1.0  # an agent's next turn often comes sooner, and replaces the tail
_SHARE = 0.05  # of the time, while streams run
_MAX_PAUSE = 0.05  # seconds, for a sequence that is awaited or about to be evicted
_RETRY_SECONDS = 0.02


@dataclass
class _Job:
    length: int
    due: float
    waiters: list[Future[None]] = field(default_factory=list)
    prefix: StoredPrefix | None = None
    ranges: deque[tuple[int, int]] = field(default_factory=deque)  # that the store lacks


class Offloader:
    def __init__(self, engine: Engine, store: CacheStore, clock: Callable[[], float]) -> None:
        self._engine, self._store, self._clock = engine, store, clock
        self._jobs: dict[CachedSequence, _Job] = {}
        self._rested = self._retry = 0.0

    def add(self, cached: "CachedSequence", waiter: Future[None] | None = None) -> None:
        """Save a sequence when there is time. With a `waiter`, save it now."""
        if waiter or len(cached.tokens) >= MIN_SAVED:
            waiters = self._jobs[cached].waiters if cached in self._jobs else []
            waiters += [waiter] if waiter else []
            self._jobs[cached] = _Job(len(cached.tokens), self._clock() + _IDLE_SECONDS, waiters)

    def forget(self, cached: "CachedSequence") -> None:
        if job := self._jobs.pop(cached, None):
            for waiter in job.waiters:
                if waiter.set_running_or_notify_cancel():
                    waiter.set_result(None)

    def evict(self, cached: "CachedSequence", length: int) -> None:
        """Save what the sequence holds past `length`, as far as a short pause allows."""
        if job := self._jobs.get(cached):
            ranges = self._ranges(cached, job)
            kept = deque(at for at in ranges if at[1] <= length)
            job.ranges = deque(at for at in ranges if at[1] > length)
            # The block that is cut is saved whole, or else not at all.
            self._copy(cached, job, self._clock() + _MAX_PAUSE)
            job.ranges = kept

    def due(self, busy: bool) -> float | None:
        """Seconds until `step` has work."""
        if not self._jobs:
            return None
        job = self._jobs[self._next()]
        due = 0 if job.waiters else max(job.due, self._rested if busy else 0)
        return max(max(due, self._retry) - self._clock(), 0)

    def step(self) -> None:
        if not self._jobs:
            return
        cached, began = self._next(), self._clock()
        job = self._jobs[cached]
        self._copy(cached, job, began + (_MAX_PAUSE if job.waiters else 0))
        self._rested = began + (self._clock() - began) / _SHARE
        if not job.ranges:
            self.forget(cached)
        elif not self._store.has_room():
            self._retry = self._clock() + _RETRY_SECONDS

    def finish(self) -> None:
        """Save everything, the latest first, since the worker may be killed before the end."""
        for cached, job in reversed(list(self._jobs.items())):
            while self._ranges(cached, job) and self._store.wait_for_room():
                self._copy(cached, job, 0)
            self.forget(cached)

    def _next(self) -> "CachedSequence":
        awaited = (cached for cached, job in self._jobs.items() if job.waiters)
        return next(awaited, None) or next(iter(self._jobs))

    def _ranges(self, cached: "CachedSequence", job: _Job) -> deque[tuple[int, int]]:
        if not job.prefix:
            job.prefix, ranges = self._store.match(cached, 0), block_ranges(job.length)
            if not self._engine.capabilities.trims_anywhere:
                ranges += [(at, at) for at in {*cached.checkpoints, job.length} if at <= job.length]
            job.ranges = deque(self._store.missing(job.prefix, sorted(ranges)))
        return job.ranges

    def _copy(self, cached: "CachedSequence", job: _Job, until: float) -> None:
        """At least one block, if the store has room."""
        ranges = self._ranges(cached, job)
        assert job.prefix
        while ranges and self._store.has_room():
            try:
                if block := self._export(cached, *ranges.popleft()):
                    self._store.put(job.prefix, block)
            except Exception:
                log.exception("cannot save a prompt's cache")
                ranges.clear()
            if self._clock() >= until:
                return

    def _export(self, cached: "CachedSequence", start: int, end: int) -> Block | None:
        engine = self._engine
        if start < end:
            return Block(start, end, engine.export_tokens(cached.id, start, end))
        checkpoint = cached.checkpoints.get(end)
        if checkpoint is None and end == len(cached.tokens):
            checkpoint = engine.checkpoint(cached.id)
        if checkpoint is None:
            return None  # it has been evicted
        return Block(end, end, engine.export_checkpoint(checkpoint, end))
