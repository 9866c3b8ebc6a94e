"""The quickest way for a worker to get a prompt's cache: its own prefill, or another worker."""

import heapq
import math
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

from coordinator.cluster.members import Worker
from coordinator.cluster.request_state import ClusterRequest
from tutti_proto import transfer_pb2 as wire
from tutti_proto.transfers import MIN_TRANSFER_TOKENS, transfer_seconds

_ASSUMED_BYTES_PER_SECOND = 100e6  # gigabit Ethernet, until a probe has measured the pair
_MIN_PREFILL_TOKENS = 256
# Prefill elsewhere takes that worker's time too, and speeds are noisy, so it must win clearly.
_MIN_SPEEDUP, _MIN_SAVING = 1.5, 0.5
_CANDIDATES = 4


class PrefillPlan(NamedTuple):
    seconds: float  # until the worker has the whole prompt, apart from its backlog
    tokens: int  # that it computes itself
    source: Worker | None = None
    source_seconds: float | None = None  # set if the source is to prefill what it lacks
    below_share: float = 0.0  # set if the source is only in case the worker has lost its cache

    def peer(self, always: bool) -> wire.CachePeer:
        assert self.source
        peer = self.source.as_peer()
        peer.below_share = self.below_share
        if self.source_seconds is not None:
            peer.prefill, peer.prefill_seconds = True, self.source_seconds
        peer.always = always or (peer.prefill and self.source.prefills_only)
        return peer


class Peers:
    """One request's possible sources, among the workers that can transfer caches."""

    def __init__(self, state: ClusterRequest, workers: Collection[Worker]) -> None:
        self._state, self._uncached = state, state.prefixes.uncached_on
        self._workers = () if state.maybe_poison else workers

    def choose(self, target: Worker, speed: float) -> PrefillPlan:
        """The plan for the worker that has been chosen."""
        plan, prefixes = self.plan(target, speed), self._state.prefixes
        if plan.source or target not in self._workers:
            return plan
        # It counts as holding a prompt that it is still fetching, and will fetch that only once.
        for request_id, source in target.fetching.items():
            other = target.assigned[request_id]
            peer = other.request.cache_peer
            shared = not prefixes.holders.keys().isdisjoint(other.prefixes.holders)
            if shared and source in self._usable and not peer.below_share:
                prefills = peer.prefill and source in self._prefillers
                waiting = peer.prefill_seconds if prefills else None
                return plan._replace(source=source, source_seconds=waiting)
        # It also counts as holding what it has since evicted, or lost in a restart.
        holder = self._holder_for(target) if len(prefixes.cached) > 1 else None
        if holder and (held := prefixes.cached[holder.node]) >= MIN_TRANSFER_TOKENS:
            # Half, since the tokens here are estimates.
            return plan._replace(source=holder, below_share=min(held / prefixes.tokens, 1) / 2)
        return plan

    def plan(self, target: Worker, speed: float) -> PrefillPlan:
        uncached = self._uncached(target.node)
        plan = PrefillPlan(uncached / speed, uncached)
        if uncached < MIN_TRANSFER_TOKENS or target not in self._workers:
            return plan
        holder = self._holder_for(target)
        if holder and uncached - (rest := self._uncached(holder.node)) >= MIN_TRANSFER_TOKENS:
            seconds = sending_seconds(holder, target, uncached - rest) + rest / speed
            # It is named either way: the target knows the exact counts, and decides.
            faster = seconds < plan.seconds
            plan = PrefillPlan(seconds, rest, holder) if faster else plan._replace(source=holder)
        if plan.tokens < _MIN_PREFILL_TOKENS or target.prefills_only:
            return plan
        source = next((worker for worker in self._prefillers if pairs(worker, target)), None)
        if source is None:
            return plan
        waiting = self._prefill_seconds(source, speed)
        seconds = waiting + sending_seconds(source, target, uncached)
        wins = seconds * _MIN_SPEEDUP < plan.seconds and seconds + _MIN_SAVING < plan.seconds
        # A role needs no measurements, unless the source would compute much that is cached here.
        by_role = source.prefills_only and self._uncached(source.node) <= 2 * plan.tokens
        if by_role or (wins and target.load.prefill_speed):
            return PrefillPlan(seconds, 0, source, waiting)
        return plan

    @cached_property
    def _usable(self) -> list[Worker]:
        return [
            worker
            for worker in self._workers
            if not (worker.stalled or worker.overdue or worker.id in self._state.avoid)
        ]

    @cached_property
    def _holders(self) -> list[Worker]:
        holders = [worker for worker in self._usable if worker.node in self._state.prefixes.cached]
        return sorted(holders, key=lambda worker: (self._uncached(worker.node), worker.backlog))

    @cached_property
    def _prefillers(self) -> list[Worker]:
        state = self._state
        if state.has_images or state.retries:  # it may be what ended its last worker
            return []
        able = (
            worker
            for worker in self._usable
            if worker.serving
            and worker.context > state.prefixes.tokens
            and worker.hello.cache.role != wire.WORKER_ROLE_DECODE
            and (worker.prefills_only or (worker.has_room and worker.load.prefill_speed))
        )
        return heapq.nsmallest(
            _CANDIDATES,
            able,
            key=lambda w: (not w.prefills_only, self._prefill_seconds(w, math.inf)),
        )

    def _holder_for(self, target: Worker) -> Worker | None:
        return next((worker for worker in self._holders if pairs(worker, target)), None)

    def _prefill_seconds(self, worker: Worker, assumed_speed: float) -> float:
        tokens = worker.backlog + self._uncached(worker.node)
        return tokens / (worker.load.prefill_speed or assumed_speed)


def pairs(source: Worker, target: Worker) -> bool:
    """Whether a transfer may be tried. The target runs the probe first if it has not yet."""
    link = target.links.get(source)
    alike = source.hello.cache.layout == target.hello.cache.layout
    return source is not target and alike and not (link and link.refusal)


def sending_seconds(source: Worker, target: Worker, tokens: int) -> float:
    link = target.links.get(source) or wire.PeerLink(
        bytes_per_second=_ASSUMED_BYTES_PER_SECOND, token_bytes=source.hello.cache.token_bytes
    )
    return transfer_seconds(link, tokens)
