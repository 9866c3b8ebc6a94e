"""The coordinator's end of each gRPC stream: the nodes and workers that have joined."""

import asyncio
import itertools
import time
from collections import deque
from typing import Generic, TypeVar

from coordinator.cluster.request_state import ClusterRequest, check_size
from tutti_proto import cluster_pb2 as pb
from tutti_proto.generation_pb2 import TASK_GENERATE
from tutti_proto.transfer_pb2 import CachePeer, FetchRequest, PeerLink
from tutti_proto.transport import BATCH_BYTES, HEARTBEAT_SECONDS, MAX_ITEM_BYTES

Command = TypeVar("Command")

_ID_BYTES = 10
_ids = itertools.count(1)


class Member(Generic[Command]):
    def __init__(self) -> None:
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._unsent: deque[Command] = deque()
        self._ready = asyncio.Event()

    def send(self, command: Command) -> None:
        self._unsent.append(command)
        self._ready.set()

    async def next_command(self) -> Command:
        while not self._unsent:
            self._ready.clear()
            await self._ready.wait()
        return self._unsent.popleft()

    def close(self, reason: str) -> None:
        """End the stream, telling the other side why."""
        if not self.closed.done():
            self.closed.set_result(reason)


class Node(Member[pb.NodeCommand]):
    def __init__(self, report: pb.NodeReport) -> None:
        super().__init__()
        self.name = report.name
        self.joined = time.time()
        self._pending: dict[int, asyncio.Future[pb.CommandResult]] = {}
        self.update(report)

    def update(self, report: pb.NodeReport) -> None:
        self.report = report
        self.offers = {offer.model.name: offer for offer in report.offers}
        for result in report.results:
            self._resolve(result)

    def call(self, command: pb.NodeCommand) -> asyncio.Future[pb.CommandResult]:
        command.id = next(_ids)
        result = self._pending[command.id] = asyncio.get_running_loop().create_future()
        self.send(command)
        return result

    def close(self, reason: str) -> None:
        super().close(reason)
        for each in list(self._pending):
            self._resolve(pb.CommandResult(id=each, error="the node left the cluster", retry=True))

    def _resolve(self, result: pb.CommandResult) -> None:
        future = self._pending.pop(result.id, None)
        if future is not None and not future.done():
            future.set_result(result)


class Worker(Member[pb.WorkerCommand]):
    """One loaded model on one node: its load, its health and our requests on it."""

    def __init__(self, hello: pb.WorkerHello) -> None:
        super().__init__()
        self.id = next(_ids)
        self.hello = hello
        self.node = hello.node
        self.model = hello.model.name
        self.context = hello.model.context
        self.slots = max(hello.slots, 1)
        self.assigned: dict[int, ClusterRequest] = {}  # by Request.id

        self.load = pb.Load()
        self.backlog = 0.0  # prompt tokens to compute, counting those sent since the last report
        self.foreign = 0  # requests from other coordinators
        self.refusing = False  # it has just answered Busy
        self.stalled = False
        self.silent_seconds = 0.0
        self.stuck_seconds = 0.0  # for which it has had work and taken no step
        self.generated_tokens = 0
        self._batch_bytes = 0

        self.prefills_only = False  # set by its pool, which knows whether transfers are on
        self.links: dict[Worker, PeerLink] = {}  # what it has measured of each source
        self.probing: Worker | None = None
        self.probed_at: dict[Worker, float] = {}
        self.fetching: dict[int, Worker] = {}  # by Request.id, the source that it may still need
        self.exports = 0  # the requests on other workers for which it is that source

    @property
    def serving(self) -> bool:
        return not (self.load.draining or self.stalled)

    @property
    def requests(self) -> int:
        return self.foreign + len(self.assigned)

    @property
    def has_room(self) -> bool:
        if self.refusing or not self.serving:
            return False
        # Another coordinator refills a slot before we hear that it was free. While it has the
        # larger share, one of ours may wait in the worker's own queue, or ours would starve.
        return self.requests < self.slots + (self.foreign > len(self.assigned))

    @property
    def overdue(self) -> bool:
        return self.silent_seconds > 2.5 * HEARTBEAT_SECONDS

    def observe(self, load: pb.Load) -> None:
        requests = load.running + load.waiting
        if load.steps != self.load.steps or not requests:
            self.stuck_seconds = 0.0
            self.stalled = False
        self.load = load
        self.backlog = load.prefill_backlog
        self.foreign = max(requests - len(self.assigned), 0)

    def assign(self, state: ClusterRequest, source: "Worker | None" = None) -> None:
        """Raises ApiError if the request has grown too large to send."""
        check_size(size := state.request.ByteSize(), MAX_ITEM_BYTES)
        state.request.id = next(_ids)
        state.worker = self.hello
        state.waiting = None
        self.assigned[state.request.id] = state
        self._fill_slots()
        self._batch(size).requests.append(state.request)
        if source:
            self.fetching[state.request.id] = source
            source._count_exports(1)

    def release(self, state: ClusterRequest, *, cancel: bool) -> None:
        del self.assigned[state.request.id]
        self._fill_slots()
        self.end_fetch(state.request.id)
        state.worker = None
        if not self.requests:  # a short reply can come and go between two reports of the load
            self.backlog = 0
        if cancel:
            self._batch(_ID_BYTES).cancels.append(state.request.id)

    def _fill_slots(self) -> None:
        taken = 0
        for state in self.assigned.values():
            generates = state.request.task == TASK_GENERATE
            taken += generates
            state.beyond_slots = generates and taken > self.slots

    def as_peer(self) -> CachePeer:
        return CachePeer(node=self.node, worker=self.hello.cache.worker)

    def probe(self, source: "Worker") -> None:
        self.probing = source
        self._batch(_ID_BYTES).probes.append(source.as_peer())

    def export(self, fetch: FetchRequest) -> None:
        self._batch(fetch.ByteSize()).exports.append(fetch)

    def end_fetch(self, request_id: int) -> None:
        if source := self.fetching.pop(request_id, None):
            source._count_exports(-1)

    def _count_exports(self, change: int) -> None:
        self.exports += change
        self._batch(_ID_BYTES).linger = self.exports > 0

    def _batch(self, size: int) -> pb.WorkerCommand:
        """The unsent message that has room for `size` bytes more."""
        self._batch_bytes += size
        if not self._unsent or self._batch_bytes > BATCH_BYTES:
            self.send(pb.WorkerCommand())
            self._batch_bytes = size
        return self._unsent[-1]
