"""Builds and runs a coordinator."""

import asyncio
import gc
import resource
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Router
from starlette.types import ASGIApp

from coordinator import admin, api
from coordinator.browser.routes import routes as browser_routes
from coordinator.cluster import Cluster
from coordinator.dashboard.routes import routes as dashboard_routes
from coordinator.errors import StartupError
from coordinator.security.access import Access, inside_host, outside_host
from coordinator.security.middleware import AuthMiddleware
from coordinator.security.origins import OriginPolicy
from coordinator.services import Services
from coordinator.settings import Settings
from coordinator.store import open_store
from tutti_proto.joining import join_address

_BACKLOG = 4096
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_IDLE_CONNECTION_SECONDS = 75


@dataclass(frozen=True)
class Coordinator:
    """A running coordinator."""

    access: Access
    cluster: Cluster
    port: int
    _http: uvicorn.Server

    @property
    def url(self) -> str:
        return self._url(outside_host(self.access.settings))

    @property
    def inside_url(self) -> str:
        return self._url(inside_host(self.access.settings))

    @property
    def inside_grpc_address(self) -> str:
        return join_address(inside_host(self.access.settings), self.cluster.grpc_port)

    async def finish_replies(self) -> None:
        """Take no new connections, and return when the running replies have ended."""
        self._http.should_exit = True
        while self.cluster.running:
            await asyncio.sleep(0.05)

    def _url(self, host: str) -> str:
        scheme = "https" if self.access.settings.tls_cert else "http"
        return f"{scheme}://{join_address(host, self.port)}"


@asynccontextmanager
async def run_coordinator(settings: Settings) -> AsyncIterator[Coordinator]:
    access = Access.of(settings)
    settings = replace(settings, advertise=outside_host(settings))
    _allow_many_connections()
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port))
        store = await stack.enter_async_context(open_store(settings))
        cluster = Cluster(settings, store)
        token = access.join_token
        # Exited first, so that replies end with an error event while HTTP can still deliver it.
        async with cluster.serving(token.secret if token else None, access.grpc_credentials):
            services = Services(settings, cluster, store, access.join_command(cluster.grpc_port))
            http = _http_server(build_app(services, access), settings)
            await stack.enter_async_context(_serving(http, listener))
            gc.freeze()  # collections need not walk all that start-up made
            yield Coordinator(access, cluster, listener.getsockname()[1], http)


def build_app(services: Services, access: Access) -> ASGIApp:
    routes = [*api.routes(services), *admin.routes(services), *browser_routes(services.settings)]
    routes += dashboard_routes(services)
    router = Router(routes, redirect_slashes=False)
    app = AuthMiddleware(router, OriginPolicy(services.settings), access.keys, services.store)
    if not (origins := services.settings.cors_origins):
        return app
    exposed = ["x-tutti-node", "x-request-id", "retry-after"]
    return CORSMiddleware(
        app, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
    )


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command handles them: a node must drain before its coordinator stops


def _http_server(app: ASGIApp, settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=None,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    try:
        config.load()
    except OSError as error:
        raise StartupError(
            f"cannot use {settings.tls_cert} for HTTPS ({error.strerror}): --tls-cert and "
            "--tls-key must be a PEM certificate and its unencrypted key"
        ) from None
    return _HttpServer(config)


@asynccontextmanager
async def _serving(http: uvicorn.Server, listener: socket.socket) -> AsyncIterator[None]:
    task = asyncio.create_task(http.serve([listener]))
    try:
        yield
    finally:
        http.should_exit = True
        # A reader that has stalled must not hold up the exit.
        await asyncio.wait([task], timeout=2)
        http.force_exit = True
        for connection in list(http.server_state.connections):
            connection.transport.abort()
        await task


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {reason}; change --port or --host"
        ) from None


def _allow_many_connections() -> None:
    """The usual soft limits, 256 on macOS and 1,024 on Linux, are below a busy cluster's needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65536, 10240):
        with suppress(ValueError, OSError):
            return resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
