"""One request's passage through the cluster, whatever its task."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from coordinator.cluster.affinity import Prefixes
from coordinator.cluster.worker import Worker
from coordinator.errors import ApiError
from coordinator.security.caller import Caller
from tutti_proto.generation_pb2 import Request, Update

# A request that kills its worker must not go on to kill them all. Such a request gets no
# further each time, which tells it from a long reply that has merely been unlucky.
MAX_RETRIES = 5
MAX_RETRIES_IN_PLACE = 2


def copy_of(request: Request) -> Request:
    copy = Request()
    copy.CopyFrom(request)
    return copy


class Ticket(ABC):
    def __init__(self, request: Request, caller: Caller) -> None:
        self.id = secrets.token_hex(8)
        self.request = copy_of(request)
        self.size = request.ByteSize()
        self.model = request.model
        self.caller = caller
        self.arrived = time.monotonic()
        self.on_cancel: Callable[[Ticket], None] | None = None  # set until it ends

        self.prefixes = Prefixes()
        self.worker: Worker | None = None
        self.wire_id = 0
        self.nodes: list[str] = []  # that it has been sent to

        self.only_node = ""  # the caller wants this node and no other
        self.min_context = 0
        self.vocabulary = ""  # once it holds tokens, the only vocabulary that can read them
        self.avoid: set[Worker] = set()
        self.losses = 0
        self.losses_in_place = 0  # since its last token
        self.stranded_seconds = 0.0  # for which no worker could have taken it

    @property
    def picky(self) -> bool:
        return bool(self.only_node or self.min_context or self.vocabulary or self.avoid)

    @property
    def suspect(self) -> bool:
        """It may be what kills workers, and has one more try."""
        return self.losses_in_place == MAX_RETRIES_IN_PLACE

    @property
    def out_of_tries(self) -> bool:
        return self.losses > MAX_RETRIES or self.losses_in_place > MAX_RETRIES_IN_PLACE

    def suits(self, worker: Worker) -> bool:
        return (
            self.only_node in ("", worker.node)
            and worker.context >= self.min_context
            and self.vocabulary in ("", worker.hello.model.vocabulary_hash)
            and worker not in self.avoid
        )

    def cancel(self) -> None:
        """Give the request up, which frees its place. Harmless once it has ended."""
        if self.on_cancel is not None:
            self.on_cancel(self)

    def describe(self) -> dict[str, Any]:
        """For logs and the dashboard, so none of the request's text."""
        return {
            "id": self.id,
            "trace_id": self.request.trace_id,
            "model": self.model,
            "caller": self.caller.id,
            "node": self.nodes[-1] if self.nodes else None,
            "seconds": round(time.monotonic() - self.arrived, 3),
        }

    @property
    def phase(self) -> str:
        return "queued" if self.worker is None else "prefill"

    def next_request(self) -> Request:
        """What to send to the next worker."""
        return self.request

    def context_wanted(self) -> int:
        """The context with which another worker would do as well as its present one."""
        return self.worker.context if self.worker else 0

    def interrupt(self) -> None:  # noqa: B027
        """Its worker will not go on with it."""

    def tick(self, seconds: float) -> None:  # noqa: B027
        """Time has passed."""

    @abstractmethod
    def receive(self, update: Update) -> None:
        """Take an update's output. Raises ApiError if the request cannot go on."""

    @abstractmethod
    def complete(self, update: Update) -> str:
        """Take the last update, and return the outcome's name. May raise ApiError."""

    @abstractmethod
    def abort(self, error: ApiError | None) -> None:
        """End with `error`, or with None because the caller has gone."""


class Question(Ticket):
    """A request that one update answers: a rendering or embeddings."""

    def __init__(self, request: Request, caller: Caller) -> None:
        super().__init__(request, caller)
        self.answer: asyncio.Future[Update] = asyncio.get_running_loop().create_future()

    def receive(self, update: Update) -> None:
        """Only the last update matters."""

    def complete(self, update: Update) -> str:
        if not self.answer.done():
            self.answer.set_result(update)
        return "answered"

    def abort(self, error: ApiError | None) -> None:
        if error is not None and not self.answer.done():
            self.answer.set_exception(error)
