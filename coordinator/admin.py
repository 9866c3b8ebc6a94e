"""Routes for operators: probes, metrics, the cluster's state, and commands to its nodes."""

from dataclasses import dataclass
from functools import partial

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator import metrics
from coordinator.api.body import read_json
from coordinator.api.wire import json_response
from coordinator.cluster import view
from coordinator.cluster.commands import MODEL_VERBS, VERBS, run_command
from coordinator.security.caller import caller_of
from coordinator.services import Services


class _ModelBody(Struct):
    model: str


def routes(services: Services) -> list[Route]:
    admin = _Admin(services)
    # `path`, since a node's name may hold a slash.
    commands = [
        Route(f"/api/nodes/{{node:path}}/{verb}", partial(admin.command, verb), methods=["POST"])
        for verb in VERBS
    ]
    return [
        Route("/health", admin.health),
        Route("/ready", admin.ready),
        Route("/metrics", admin.metrics),
        Route("/api/cluster", admin.cluster),
        Route("/api/join", admin.join),
        Route("/api/requests", admin.requests),
        Route("/api/requests/{id}/cancel", admin.cancel, methods=["POST"]),
        *commands,
    ]


@dataclass(frozen=True)
class _Admin:
    services: Services

    async def health(self, _: Request) -> Response:
        return _uncached({"status": "ok"})

    async def ready(self, _: Request) -> Response:
        if self.services.cluster.registry.ready():
            return _uncached({"status": "ready"})
        return _uncached({"status": "no model can be served"}, 503)

    async def metrics(self, _: Request) -> Response:
        text = view.exposition(self.services.cluster, self.services.store)
        return Response(text, media_type=metrics.CONTENT_TYPE)

    async def cluster(self, request: Request) -> Response:
        caller = caller_of(request.scope)
        return _uncached(view.overview(self.services.cluster, self.services.store, caller))

    async def join(self, request: Request) -> Response:
        caller_of(request.scope).check_admin("Adding a node")
        return _uncached({"command": self.services.join_command})

    async def requests(self, request: Request) -> Response:
        states = self.services.cluster.requests_of(caller_of(request.scope))
        return _uncached({"requests": [each.describe() | {"phase": each.phase} for each in states]})

    async def cancel(self, request: Request) -> Response:
        count = self.services.cluster.cancel(request.path_params["id"], caller_of(request.scope))
        return _uncached({"cancelled": count})

    async def command(self, verb: str, request: Request) -> Response:
        caller_of(request.scope).check_admin("Managing nodes")
        model = (await read_json(request, _ModelBody)).model if verb in MODEL_VERBS else ""
        await run_command(self.services.cluster.registry, request.path_params["node"], verb, model)
        return _uncached({"status": "ok"})


def _uncached(value: object, status: int = 200) -> Response:
    return json_response(value, status, {"Cache-Control": "no-store"})
