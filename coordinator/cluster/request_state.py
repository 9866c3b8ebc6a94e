"""The coordinator's state of one request, whatever its task."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from coordinator.cluster.affinity import Prefixes
from coordinator.errors import ApiError
from coordinator.security.caller import Caller
from tutti_proto.cluster_pb2 import WorkerHello
from tutti_proto.generation_pb2 import Request, Update
from tutti_proto.revisions import newer_options

# A poison request, which kills its worker, must not go on to kill them all. It gains no token
# between tries, which tells it from a long reply that has merely been unlucky.
MAX_RETRIES = 5
MAX_RETRIES_WITHOUT_PROGRESS = 2


def copy_of(request: Request) -> Request:
    copy = Request()
    copy.CopyFrom(request)
    return copy


def holds_images(request: Request) -> bool:
    return any(message.images for message in request.chat.messages)


def check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The request takes over {limit >> 20} MiB once expanded. Send less."
        raise ApiError(413, message, code="request_too_large")


class ClusterRequest(ABC):
    def __init__(self, request: Request, caller: Caller, only_node: str = "") -> None:
        self.id = secrets.token_hex(8)
        self.request = copy_of(request)
        self.size = request.ByteSize()
        self.model = request.model
        self.caller = caller
        self.arrived = time.monotonic()
        self.on_cancel: Callable[[ClusterRequest], None] | None = None  # set until it ends

        self.prefixes = Prefixes()
        self.worker: WorkerHello | None = None  # the one that has it now
        self.nodes: list[str] = []  # that it has been sent to
        self.waiting: bool | None = None  # as that worker has last said, if it has
        self.beyond_slots = False  # the requests that were sent there before it fill the slots

        self.only_node = only_node
        self.min_context = 0
        self.vocabulary = ""  # once it holds tokens, the hash of the vocabulary that they are in
        self.has_images = False
        self.newer_options = newer_options(request)  # what it uses that older workers would ignore
        self.untruncated = False  # too long for an older worker, which cannot leave turns out
        self.avoid: set[int] = set()  # the ids of workers that have failed on it
        self.retries = 0
        self.retries_without_progress = 0
        self.unserved_seconds = 0.0  # for which no worker could have taken it

    @property
    def constrained(self) -> bool:
        needs = self.min_context or self.vocabulary or self.has_images or self.newer_options
        return bool(needs or self.only_node or self.avoid)

    @property
    def maybe_poison(self) -> bool:
        """It may be what kills workers, and has one more try."""
        return self.retries_without_progress == MAX_RETRIES_WITHOUT_PROGRESS

    @property
    def out_of_retries(self) -> bool:
        stuck = self.retries_without_progress > MAX_RETRIES_WITHOUT_PROGRESS
        return stuck or self.retries > MAX_RETRIES

    @property
    def phase(self) -> str:
        return "queued" if self.worker is None or self.waits_on_worker else "prefill"

    @property
    def waits_on_worker(self) -> bool:
        return self.beyond_slots if self.waiting is None else self.waiting

    def cancel(self) -> None:
        """Free its place. Harmless once it has ended."""
        if self.on_cancel is not None:
            self.on_cancel(self)

    def describe(self) -> dict[str, Any]:
        """For logs and the dashboard, so none of the request's text."""
        return {
            "id": self.id,
            "trace_id": self.request.trace_id,
            "model": self.model,
            "caller": self.caller.id,
            "key": self.caller.name,
            "node": self.nodes[-1] if self.nodes else None,
            "seconds": round(time.monotonic() - self.arrived, 3),
        }

    def context_wanted(self) -> int:
        """The context with which another worker would do as well as its present one."""
        return self.worker.model.context if self.worker else 0

    def highest_token(self) -> int:
        """Of the ids in `vocabulary` that the next worker would have to read."""
        return 0

    def receive(self, update: Update) -> None:  # noqa: B027
        """Take an update's output. Raises ApiError if the request cannot go on."""

    def interrupt(self) -> None:  # noqa: B027
        """Its worker will not go on with it: make `request` ready for the next."""

    def tick(self, seconds: float) -> None:  # noqa: B027
        """Time has passed."""

    @abstractmethod
    def complete(self, update: Update) -> str:
        """Take the last update, and return the outcome's name. May raise ApiError."""

    @abstractmethod
    def abort(self, error: ApiError | None) -> None:
        """End with `error`, or with None because the caller has gone."""


class UnaryRequest(ClusterRequest):
    """A request that one update answers: a rendering or embeddings."""

    def __init__(self, request: Request, caller: Caller, only_node: str = "") -> None:
        super().__init__(request, caller, only_node)
        self.answer: asyncio.Future[Update] = asyncio.get_running_loop().create_future()

    def complete(self, update: Update) -> str:
        if not self.answer.done():
            self.answer.set_result(update)
        return "answered"

    def abort(self, error: ApiError | None) -> None:
        if error is not None and not self.answer.done():
            self.answer.set_exception(error)
