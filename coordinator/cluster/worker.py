"""One loaded model on one node: its load, its health and our requests on it."""

import itertools
from typing import TYPE_CHECKING

from coordinator.cluster.link import Link
from tutti_proto.cluster_pb2 import Load, WorkerCommand, WorkerHello
from tutti_proto.generation_pb2 import Request
from tutti_proto.transport import HEARTBEAT_SECONDS

if TYPE_CHECKING:
    from coordinator.cluster.ticket import Ticket

# Requests are sent together up to this size, which keeps any message far below gRPC's limit.
_BATCH_BYTES = 1 << 20


class Worker:
    def __init__(self, hello: WorkerHello) -> None:
        self.hello = hello
        self.node = hello.node
        self.model = hello.model.name
        self.context = hello.model.context
        self.slots = max(hello.slots, 1)
        self.link: Link[WorkerCommand] = Link()
        self.tickets: dict[int, Ticket] = {}

        self.load = Load()
        self.prefill_speed = 0.0
        self.decode_speed = 0.0
        self.backlog = 0.0  # prompt tokens to compute, counting those sent since the last report
        self.foreign = 0  # requests from other coordinators
        self.draining = False
        self.refusing = False  # it has just answered Busy
        self.stalled = False
        self.silent_seconds = 0.0
        self.stuck_seconds = 0.0  # for which it has had work and taken no step
        self.generated_tokens = 0

        self._ids = itertools.count(1)
        self._batch_bytes = 0

    @property
    def serving(self) -> bool:
        return not (self.draining or self.stalled)

    @property
    def requests(self) -> int:
        return self.foreign + len(self.tickets)

    @property
    def has_room(self) -> bool:
        """Whether to send it a request that waits here."""
        if self.refusing or not self.serving:
            return False
        # Another coordinator refills a slot before we hear that it was free. While it has the
        # larger share, one of ours may wait in the worker's own line, or ours would starve.
        return self.requests < self.slots + (self.foreign > len(self.tickets))

    @property
    def overdue(self) -> bool:
        return self.silent_seconds > 2.5 * HEARTBEAT_SECONDS

    def observe(self, load: Load) -> None:
        requests = load.running + load.waiting
        if load.steps != self.load.steps or not requests:
            self.stuck_seconds = 0.0
            self.stalled = False
        self.load = load
        self.prefill_speed = load.prefill_speed
        self.decode_speed = load.decode_speed
        self.backlog = load.prefill_backlog
        self.foreign = max(requests - len(self.tickets), 0)
        self.draining = load.draining

    def send(self, ticket: "Ticket", request: Request) -> None:
        request.id = ticket.wire_id = next(self._ids)
        ticket.worker = self
        self.tickets[request.id] = ticket
        self._batch().requests.append(request)
        self._batch_bytes += request.ByteSize()

    def release(self, ticket: "Ticket", *, cancel: bool) -> None:
        del self.tickets[ticket.wire_id]
        ticket.worker = None
        if not self.requests:  # a short reply can come and go between two reports of the load
            self.backlog = 0
        if cancel:
            self._batch().cancels.append(ticket.wire_id)

    def _batch(self) -> WorkerCommand:
        if not self.link.unsent or self._batch_bytes > _BATCH_BYTES:
            self.link.send(WorkerCommand())
            self._batch_bytes = 0
        return self.link.unsent[-1]
