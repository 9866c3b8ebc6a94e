"""Builds and runs a coordinator."""

import asyncio
import gc
import resource
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace

import uvicorn
from starlette.routing import Router
from starlette.types import ASGIApp

from coordinator import accounts, admin, api
from coordinator.api.responses.background import background_runs
from coordinator.browser.routes import routes as browser_routes
from coordinator.cluster import Cluster
from coordinator.dashboard.routes import routes as dashboard_routes
from coordinator.http_server import http_server, listen, serving
from coordinator.reload import Reloader
from coordinator.security.access import Access, inside_host, outside_host
from coordinator.security.middleware import AuthMiddleware
from coordinator.security.origins import OriginPolicy
from coordinator.services import Services, open_services
from coordinator.settings import Settings
from coordinator.store import open_store
from tutti_proto.joining import join_address

# What local apps may call: the dialects' routes, and those by which they see that a server is up.
_INFERENCE_PATHS = {"/", "/health", "/ready", "/openapi.json"} | {
    path for endpoint in api.ENDPOINTS for path in endpoint.paths if path != "/api/pull"
}


@dataclass(frozen=True)
class Coordinator:
    """A running coordinator."""

    access: Access
    cluster: Cluster
    port: int
    reloader: Reloader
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
    # While a thread translates a large request, the event loop waits this long for each turn.
    sys.setswitchinterval(0.001)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(settings.host, settings.port))
        store = await stack.enter_async_context(open_store(settings))
        cluster = Cluster(settings, store)
        token = access.join_token
        # Exited first, so that replies end with an error event while HTTP can still deliver it.
        async with cluster.serving(token.secret if token else None, access.grpc_credentials):
            services = await stack.enter_async_context(open_services(access, cluster, store))
            reloader = Reloader(services)
            http = http_server(build_app(services, reloader), settings)
            await stack.enter_async_context(serving(http, listener))
            stack.push_async_callback(background_runs(services).close)
            gc.freeze()  # collections need not walk all that start-up made
            yield Coordinator(access, cluster, listener.getsockname()[1], reloader, http)


def build_app(services: Services, reloader: Reloader) -> ASGIApp:
    routes = [*api.routes(services), *admin.routes(services), *browser_routes(services.settings)]
    routes += [*accounts.routes(services), reloader.route, *dashboard_routes(services)]
    router = Router(routes, redirect_slashes=False)
    origins = OriginPolicy(services.settings, _INFERENCE_PATHS)
    return origins.with_cors(AuthMiddleware(router, origins, services.keys, services.store))


def _allow_many_connections() -> None:
    """The usual soft limits, 256 on macOS and 1,024 on Linux, are below a busy cluster's needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65536, 10240):
        with suppress(ValueError, OSError):
            return resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
