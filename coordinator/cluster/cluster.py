"""What the HTTP side sees of the cluster."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from coordinator.cluster.affinity import Affinity
from coordinator.cluster.dispatcher import Dispatcher
from coordinator.cluster.mailbox import Pacer
from coordinator.cluster.membership import Membership
from coordinator.cluster.reasoning import ReasoningMemory
from coordinator.cluster.refusals import Refusals
from coordinator.cluster.registry import Registry
from coordinator.cluster.reply import Relay, Reply
from coordinator.cluster.service import Service
from coordinator.cluster.ticket import Question, Ticket
from coordinator.cluster.watchdog import Watchdog
from coordinator.errors import ApiError, StartupError
from coordinator.metrics import Metrics
from coordinator.security.caller import Caller
from coordinator.settings import Settings
from coordinator.store import Store
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.cluster_pb2_grpc import add_ClusterServicer_to_server
from tutti_proto.generation_pb2 import TASK_GENERATE, Request, Update
from tutti_proto.joining import join_address
from tutti_proto.transport import SERVER_OPTIONS


class Cluster:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.grpc_port = settings.grpc_port
        self.metrics = Metrics()
        self.refusals = Refusals()
        self.registry = Registry(settings)
        self._settings = settings
        self._store = store
        self._affinity = Affinity(store)
        self._relay = Relay(Pacer(), ReasoningMemory(store), self.metrics, settings.keep_alive)
        self.dispatcher = Dispatcher(
            self.registry, self._affinity, self.metrics, settings.queue_limit
        )
        self.members = Membership(self.registry, self.dispatcher, self.metrics)
        self._watchdog = Watchdog(settings, self.registry, self.dispatcher, self.members)
        self._arrivals: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def serving(
        self, secret: str | None = None, credentials: grpc.ServerCredentials | None = None
    ) -> AsyncIterator[None]:
        """Admit nodes, which must give `secret` if there is one."""
        server = grpc.aio.server(options=SERVER_OPTIONS)
        service: Any = Service(secret, self.members, self.dispatcher, self.refusals)
        add_ClusterServicer_to_server(service, server)
        self._bind(server, credentials)
        await server.start()
        tasks = [
            asyncio.create_task(self._watchdog.run()),
            asyncio.create_task(self.members.announce(self._store, self.address)),
        ]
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
        address = join_address(self._settings.host, self.grpc_port)
        try:
            # gRPC would print its own lines about a failure, and not say what it was.
            family, *_, place = socket.getaddrinfo(self._settings.host, self.grpc_port)[0]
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
        return join_address(self._settings.advertise or self._settings.host, self.grpc_port)

    def models(self) -> list[ModelInfo]:
        """Those that are loaded, or that a node has on disk."""
        return self.registry.models()

    def loaded(self) -> set[str]:
        return self.registry.loaded()

    def ready(self) -> bool:
        return self.registry.ready()

    def resolve(self, name: str) -> ModelInfo:
        """Raises ApiError. Until the first model appears it accepts any name, for a while."""
        return self.registry.resolve(name)

    def submit(self, request: Request, caller: Caller, node: str = "") -> Reply:
        """Start a reply, which `node` pins to one node. Cancel it if it is not read to its end."""
        reply = Reply(request, caller, self._relay)
        self._start(reply, node)
        return reply

    async def ask(self, request: Request, caller: Caller, node: str = "") -> Update:
        """Return the answer to TASK_RENDER or TASK_EMBED. Raises ApiError."""
        question = Question(request, caller)
        self._start(question, node)
        try:
            return await question.answer
        finally:
            question.cancel()

    @property
    def running(self) -> int:
        """How many requests have not ended."""
        return len(self.dispatcher.tickets)

    def tickets_of(self, caller: Caller) -> list[Ticket]:
        """The unfinished requests that `caller` may see and cancel, oldest first."""
        tickets = self.dispatcher.tickets.values()
        return [ticket for ticket in tickets if caller.admin or ticket.caller.id == caller.id]

    def cancel(self, name: str, caller: Caller) -> int:
        """End a request by its id, or all of an HTTP request's by that one's. Raises ApiError."""
        found = [t for t in self.tickets_of(caller) if name in (t.id, t.request.trace_id)]
        if not found:
            message = f"No request {name!r:.80} is running on this coordinator. It may have ended."
            raise ApiError(404, message, code="request_not_found")
        # Not a status that client libraries retry, or the request would come straight back.
        error = ApiError(410, "The request was cancelled through /api/requests.", code="cancelled")
        for ticket in reversed(found):
            self.dispatcher.abort(ticket, error)
        return len(found)

    def abort_all(self) -> None:
        """End every request with an error, since none outlives its coordinator."""
        message = "The coordinator is stopping. Send the request again."
        # The latest first, so that no freed slot goes to a request that still waits.
        for ticket in reversed(list(self.dispatcher.tickets.values())):
            self.dispatcher.abort(ticket, ApiError(503, message, code="stopping", retry_after=1))

    def _start(self, ticket: Ticket, node: str) -> None:
        ticket.only_node = node
        self.dispatcher.register(ticket)
        task = asyncio.create_task(self._arrive(ticket))
        self._arrivals.add(task)
        task.add_done_callback(self._arrivals.discard)

    async def _arrive(self, ticket: Ticket) -> None:
        try:
            await self._prepare(ticket)
        except ApiError as error:
            self.dispatcher.abort(ticket, error)
        if ticket.id in self.dispatcher.tickets:
            self.dispatcher.enqueue(ticket)
            pool = self.registry.pool(ticket.model)
            if not pool.workers and len(pool.queue) == 1:
                self._watchdog.check_queue(pool)  # so that a load need not wait for its next round

    async def _prepare(self, ticket: Ticket) -> None:
        request = ticket.request
        request.model = ticket.model = self.resolve(request.model).name
        if ticket.only_node:
            self.registry.check_serves(ticket.only_node, ticket.model)
        await self._relay.reasoning.restore(request, ticket.caller)
        if request.task == TASK_GENERATE:
            ticket.prefixes = await self._affinity.locate(request, ticket.caller)
