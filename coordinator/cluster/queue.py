"""The requests that wait for one model. Callers take turns, so that none can crowd another out."""

from collections import OrderedDict
from collections.abc import Iterator

from coordinator.cluster.request_state import ClusterRequest

MAX_BYTES = 512 << 20


class FairQueue:
    def __init__(self) -> None:
        self._requeued: dict[ClusterRequest, None] = {}
        self._by_caller: OrderedDict[str, OrderedDict[ClusterRequest, None]] = OrderedDict()
        self._fresh = 0  # those that no worker has had yet
        self._bytes = 0  # of those

    def __len__(self) -> int:
        return len(self._requeued) + self._fresh

    def __iter__(self) -> Iterator[ClusterRequest]:
        """In the order of service. The queue must not change meanwhile."""
        yield from self._requeued
        for states in self._by_caller.values():
            yield from states

    def add(self, state: ClusterRequest) -> None:
        self._by_caller.setdefault(state.caller.id, OrderedDict())[state] = None
        self._fresh += 1
        self._bytes += state.size

    def is_over(self, limit: int) -> bool:
        return self._fresh > limit or self._bytes > MAX_BYTES

    def requeue(self, state: ClusterRequest) -> None:
        """A request that comes back from a worker has had its wait, and goes first."""
        self._requeued[state] = None

    def remove(self, state: ClusterRequest) -> None:
        """Take it out, if it is in, and pass the turn to the next caller."""
        self._requeued.pop(state, None)
        states = self._by_caller.get(state.caller.id)
        if states is not None and state in states:
            del states[state]
            self._fresh -= 1
            self._bytes -= state.size
            self._by_caller.move_to_end(state.caller.id)
            if not states:
                del self._by_caller[state.caller.id]

    def to_shed(self, newcomer: ClusterRequest) -> ClusterRequest:
        """The latest request of the caller with the most; the newcomer loses a tie."""
        own = self._by_caller.get(newcomer.caller.id)
        longest = max(self._by_caller.values(), key=lambda states: (len(states), states is own))
        return next(reversed(longest))
