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
from coordinator.cluster.members import Member
from coordinator.cluster.membership import JoinError, Membership
from coordinator.cluster.relay import CacheRelay, Context, RelayError
from tutti_proto.transfer_pb2 import FetchRequest, Supplied
from tutti_proto.transfers import TRANSFER_KEY
from tutti_proto.transport import PROTOCOL_KEY, PROTOCOL_VERSION, REFUSAL_KEY, SECRET_KEY

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Member[Any])

_HELLO_SECONDS = 30.0
# A status that overtakes the node's first write reaches it as "Internal error from Core".
_REFUSAL_SECONDS = 0.1


class Service:
    def __init__(
        self, secret: str | None, members: Membership, dispatcher: Dispatcher, relay: CacheRelay
    ) -> None:
        self._relay = relay
        self._secret = secret
        self._members = members
        self._dispatcher = dispatcher

    async def Control(self, _: object, context: Context) -> None:
        node = await self._admit(context, self._members.add_node)
        await _run_stream(context, node, node.update, self._members.drop_node)

    async def Serve(self, _: object, context: Context) -> None:
        worker = await self._admit(context, self._members.add_worker)
        receive = partial(self._dispatcher.receive, worker)
        await _run_stream(context, worker, receive, self._members.drop_worker)

    async def Fetch(self, fetch: FetchRequest, context: Context) -> None:
        await self._authenticate(context)
        try:
            await self._relay.fetch(fetch, context)
        except RelayError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    async def Supply(self, _: object, context: Context) -> Supplied:
        metadata = await self._authenticate(context)
        await self._relay.supply(str(metadata.get(TRANSFER_KEY)), context)
        return Supplied()

    async def _authenticate(self, context: Context) -> dict[str, Any]:
        metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        try:
            self._check(metadata)
        except JoinError as error:
            await context.abort(error.status, str(error))
        return metadata

    async def _admit(self, context: Context, add: Callable[[Any], M]) -> M:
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
            self._members.note_refusal(error, host)
            await asyncio.sleep(_REFUSAL_SECONDS)
            await context.abort(error.status, str(error))

    def _check(self, metadata: dict[str, Any]) -> None:
        given, problem = str(metadata.get(SECRET_KEY, "")), ""
        if REFUSAL_KEY in metadata:
            problem = "the node's join token pins another certificate than this coordinator's"
        elif self._secret and not hmac.compare_digest(given.encode(), self._secret.encode()):
            problem = f"the join secret is {'wrong' if given else 'missing'}"
        if problem:
            cure = "use the `runner --join` line that the coordinator printed"
            raise JoinError(grpc.StatusCode.UNAUTHENTICATED, f"{problem}; {cure}")
        version = str(metadata.get(PROTOCOL_KEY, ""))[:16]
        if version != PROTOCOL_VERSION:
            raise JoinError(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"the node speaks protocol version {version!r} and the coordinator "
                f"{PROTOCOL_VERSION!r}; install the same version of Tutti on both",
            )


async def _run_stream(
    context: Context, member: M, receive: Callable[[Any], None], drop: Callable[[M, str], None]
) -> None:
    """Read and write until either side ends the stream. A killed peer ends it cleanly."""

    async def read() -> None:
        while (report := await context.read()) is not grpc.aio.EOF and not member.closed.done():
            receive(report)

    async def write() -> None:
        await context.send_initial_metadata(())  # tells the node that it is admitted
        while True:
            await context.write(await member.next_command())

    reader, writer = asyncio.create_task(read()), asyncio.create_task(write())
    try:
        ends: list[asyncio.Future[Any]] = [reader, writer, member.closed]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    finally:
        ours = member.closed.done()
        drop(member, "its connection ended")
        for task in (reader, writer):
            task.add_done_callback(_log_fault)
            task.cancel()
    if ours:
        await context.abort(grpc.StatusCode.UNAVAILABLE, member.closed.result())


def _log_fault(task: asyncio.Task[None]) -> None:
    error = None if task.cancelled() else task.exception()
    # These are how gRPC says that the peer has gone.
    if error and not isinstance(error, grpc.aio.BaseError | asyncio.InvalidStateError):
        log.error("a node's stream failed", exc_info=error)
