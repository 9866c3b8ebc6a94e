"""What the HTTP side sees of the cluster."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import grpc

from coordinator.cluster.affinity import Affinity, marks_of
from coordinator.cluster.dispatcher import Dispatcher
from coordinator.cluster.generation import GenerationStream, SharedState
from coordinator.cluster.loading import Loader
from coordinator.cluster.membership import Membership
from coordinator.cluster.output_queue import FlushScheduler
from coordinator.cluster.reasoning import ReasoningCache, without_reasoning
from coordinator.cluster.registry import Registry
from coordinator.cluster.relay import CacheRelay
from coordinator.cluster.request_state import ClusterRequest, UnaryRequest, check_size, holds_images
from coordinator.cluster.service import Service
from coordinator.cluster.watchdog import Watchdog
from coordinator.errors import ApiError, StartupError
from coordinator.metrics import Metrics
from coordinator.security.caller import Caller
from coordinator.settings import Settings
from coordinator.store import Store
from coordinator.usage import UsageLog
from tutti_proto.cluster_pb2_grpc import add_ClusterServicer_to_server
from tutti_proto.generation_pb2 import TASK_GENERATE, Request, Update
from tutti_proto.joining import join_address
from tutti_proto.transport import MAX_REQUEST_BYTES, SERVER_OPTIONS

T = TypeVar("T")

_INLINE_BYTES = 1 << 20
_INLINE_MESSAGES = 500


class Cluster:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.grpc_port = settings.grpc_port
        self.metrics = Metrics()
        self.usage = UsageLog(settings.home, store)
        self.registry = registry = Registry(settings)
        self.models, self.loaded, self.resolve = registry.models, registry.loaded, registry.resolve
        self.settings = settings
        self._store = store
        self._affinity = Affinity(store)
        self._shared = SharedState(
            FlushScheduler(), ReasoningCache(store), self.metrics, settings.keep_alive
        )
        self.dispatcher = Dispatcher(
            registry, self._affinity, self.metrics, self.usage, settings.queue_limit
        )
        self.members = Membership(registry, self.dispatcher, self.metrics)
        self._loader = Loader(registry, self.dispatcher, settings.queue_timeout)
        self._watchdog = Watchdog(settings, registry, self.dispatcher, self.members, self._loader)
        self._arrivals: set[asyncio.Task[None]] = set()
        self._scanning = asyncio.Lock()

    @asynccontextmanager
    async def serving(
        self, secret: str | None = None, credentials: grpc.ServerCredentials | None = None
    ) -> AsyncIterator[None]:
        """Admit nodes, which must give `secret` if there is one."""
        server = grpc.aio.server(options=SERVER_OPTIONS)
        relay = CacheRelay(self.registry, self.metrics, self.settings.stall_timeout)
        service: Any = Service(secret, self.members, self.dispatcher, relay)
        add_ClusterServicer_to_server(service, server)
        self._bind(server, credentials)
        await server.start()
        tasks = [
            asyncio.create_task(self._watchdog.run()),
            asyncio.create_task(self.members.announce(self._store, self.address)),
        ]
        async with self.usage.running():
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                self.abort_all()
                self.members.drop_all("the coordinator is stopping")
                await self._store.withdraw(self.address)
                await server.stop(grace=1)

    def _bind(self, server: grpc.aio.Server, credentials: grpc.ServerCredentials | None) -> None:
        address = join_address(self.settings.host, self.grpc_port)
        try:
            # gRPC would print its own lines about a failure, and not say what it was.
            family, *_, place = socket.getaddrinfo(self.settings.host, self.grpc_port)[0]
            socket.create_server(place, family=family).close()
            if credentials is None:
                self.grpc_port = server.add_insecure_port(address)
            else:
                self.grpc_port = server.add_secure_port(address, credentials)
        except (OSError, RuntimeError) as error:
            cause = str(getattr(error, "strerror", None) or "it is in use").partition(" (")[0]
            raise StartupError(
                f"cannot listen for nodes on {address}: {cause}; choose another --grpc-port"
            ) from None

    @property
    def address(self) -> str:
        """Where nodes reach this coordinator."""
        return join_address(self.settings.advertise or self.settings.host, self.grpc_port)

    def submit(self, request: Request, caller: Caller, node: str = "") -> GenerationStream:
        """Start a reply, which `node` pins to one node. Cancel it if it is not read to its end."""
        stream = GenerationStream(request, caller, node, self._shared)
        self._start(stream)
        return stream

    async def ask(self, request: Request, caller: Caller, node: str = "") -> Update:
        """Return the answer to TASK_RENDER or TASK_EMBED. Raises ApiError."""
        state = UnaryRequest(request, caller, node)
        self._start(state)
        try:
            return await state.answer
        finally:
            state.cancel()

    @property
    def running(self) -> int:
        """How many requests have not ended."""
        return len(self.dispatcher.requests)

    def requests_of(self, caller: Caller) -> list[ClusterRequest]:
        """The unfinished requests that `caller` may see and cancel, oldest first."""
        states = self.dispatcher.requests.values()
        return [state for state in states if caller.admin or state.caller.id == caller.id]

    def cancel(self, name: str, caller: Caller) -> int:
        """End a request by its id, or all of an HTTP request's by that one's. Raises ApiError."""
        found = [s for s in self.requests_of(caller) if name in (s.id, s.request.trace_id)]
        if not found:
            message = f"No request {name!r:.80} is running on this coordinator. It may have ended."
            raise ApiError(404, message, code="request_not_found")
        # Not a status that client libraries retry, or the request would come straight back.
        error = ApiError(410, "The request was cancelled through /api/requests.", code="cancelled")
        for state in reversed(found):
            self.dispatcher.abort(state, error)
        return len(found)

    def abort_all(self) -> None:
        """End every request with an error, since none outlives its coordinator."""
        message = "The coordinator is stopping. Send the request again."
        # The latest first, so that no freed slot goes to a request that still waits.
        for state in reversed(list(self.dispatcher.requests.values())):
            self.dispatcher.abort(state, ApiError(503, message, code="stopping", retry_after=1))

    def _start(self, state: ClusterRequest) -> None:
        self.dispatcher.register(state)
        task = asyncio.create_task(self._arrive(state))
        self._arrivals.add(task)
        task.add_done_callback(self._arrivals.discard)

    async def _arrive(self, state: ClusterRequest) -> None:
        try:
            request = state.request
            request.model = state.model = self.resolve(request.model).name
            state.caller.check_model(state.model)
            if state.only_node:
                self.registry.check_serves(state.only_node, state.model)
            request.cache_salt = "" if self.settings.share_cache else state.caller.id
            check_size(state.size, MAX_REQUEST_BYTES)
            state.has_images = await self._scan(holds_images, state)
            wanted = await self._scan(without_reasoning, state)
            await self._shared.reasoning.restore(wanted, state.caller, state.model)
            if request.task == TASK_GENERATE:
                state.prefixes = await self._affinity.locate(await self._scan(marks_of, state))
            if state.id in self.dispatcher.requests:
                self.dispatcher.enqueue(state)
                pool = self.registry.pool(state.model)
                if not pool.workers and len(pool.queue) == 1:
                    self._loader.check(pool)  # so that a load need not wait for the watchdog
        except Exception as error:
            self.dispatcher.abort(state, error)

    async def _scan(self, function: Callable[[Request], T], state: ClusterRequest) -> T:
        """Large requests are read in a thread, one at a time, so that streams go on."""
        if state.size < _INLINE_BYTES and len(state.request.chat.messages) < _INLINE_MESSAGES:
            return function(state.request)
        async with self._scanning:
            return await asyncio.to_thread(function, state.request)
