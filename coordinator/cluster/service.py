"""The gRPC service that nodes and their workers dial."""

import asyncio
import hmac
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

import grpc

from coordinator.cluster.dispatcher import Dispatcher
from coordinator.cluster.link import Link
from coordinator.cluster.membership import Membership
from coordinator.cluster.node import Node
from coordinator.cluster.refusals import JoinError, Refusals
from coordinator.cluster.worker import Worker
from tutti_proto.transport import PROTOCOL_KEY, PROTOCOL_VERSION, REFUSAL_KEY, SECRET_KEY

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
Member = TypeVar("Member", Node, Worker)

_HELLO_SECONDS = 30.0
# A status that overtakes the node's first write reaches it as "Internal error from Core".
_REFUSAL_SECONDS = 0.1
_ENDED = "its connection ended"


class Service:
    def __init__(
        self, secret: str | None, members: Membership, dispatcher: Dispatcher, refusals: Refusals
    ) -> None:
        self._secret = secret
        self._members = members
        self._dispatcher = dispatcher
        self._refusals = refusals

    async def Control(self, _: object, context: Context) -> None:
        node = await self._admit(context, self._members.add_node)
        self._refusals.forget(node.name)
        await _converse(context, node.link, node.update, partial(self._members.drop_node, node))

    async def Serve(self, _: object, context: Context) -> None:
        worker = await self._admit(context, self._members.add_worker)
        receive = partial(self._dispatcher.receive, worker)
        await _converse(context, worker.link, receive, partial(self._members.drop_worker, worker))

    async def _admit(self, context: Context, add: Callable[[Any], Member]) -> Member:
        try:
            self._check(dict(context.invocation_metadata() or ()))
            try:
                first = await asyncio.wait_for(context.read(), _HELLO_SECONDS)
            except TimeoutError:
                first = grpc.aio.EOF
            if first is grpc.aio.EOF:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "no first report arrived")
            return add(first)
        except JoinError as error:
            host = unquote(context.peer()).partition(":")[2].rpartition(":")[0]
            self._refusals.add(error, host)
            await asyncio.sleep(_REFUSAL_SECONDS)
            await context.abort(error.status, error.reason)

    def _check(self, metadata: dict[str, Any]) -> None:
        if REFUSAL_KEY in metadata:
            raise JoinError(
                grpc.StatusCode.UNAUTHENTICATED,
                "the node's join token pins another certificate than this coordinator's; "
                "use the `runner --join` line that the coordinator printed",
            )
        given = str(metadata.get(SECRET_KEY, ""))
        if self._secret and not hmac.compare_digest(given.encode(), self._secret.encode()):
            raise JoinError(
                grpc.StatusCode.UNAUTHENTICATED,
                f"the join secret is {'wrong' if given else 'missing'}; "
                "use the `runner --join` line that the coordinator printed",
            )
        version = str(metadata.get(PROTOCOL_KEY, ""))[:16]
        if version != PROTOCOL_VERSION:
            raise JoinError(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"the node speaks protocol version {version!r} and the coordinator "
                f"{PROTOCOL_VERSION!r}; install the same version of Tutti on both",
            )


async def _converse(
    context: Context, link: Link[Any], receive: Callable[[Any], None], drop: Callable[[str], None]
) -> None:
    """Read and write until either side ends the stream. A killed peer ends it cleanly."""

    async def read() -> None:
        while (report := await context.read()) is not grpc.aio.EOF and not link.closed.done():
            receive(report)

    async def write() -> None:
        await context.send_initial_metadata(())  # tells the node that it is admitted
        while True:
            await context.write(await link.next_command())

    reader, writer = asyncio.create_task(read()), asyncio.create_task(write())
    try:
        ends: list[asyncio.Future[Any]] = [reader, writer, link.closed]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    finally:
        ours = link.closed.done()
        drop(_ENDED)
        for task in (reader, writer):
            task.add_done_callback(_log_fault)
            task.cancel()
    if ours:
        await context.abort(grpc.StatusCode.UNAVAILABLE, link.closed.result())


def _log_fault(task: asyncio.Task[None]) -> None:
    error = None if task.cancelled() else task.exception()
    # These are how gRPC says that the peer has gone.
    if error and not isinstance(error, grpc.aio.BaseError | asyncio.InvalidStateError):
        log.error("a node's stream failed", exc_info=error)
