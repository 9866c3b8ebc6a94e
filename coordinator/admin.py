"""Routes for operators: probes, metrics, the cluster's state, and orders to its nodes."""

from dataclasses import dataclass
from functools import partial

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator import metrics
from coordinator.api.body import read_json
from coordinator.api.wire import json_response
from coordinator.cluster import orders, view
from coordinator.errors import ApiError
from coordinator.security.caller import caller_of
from coordinator.services import Services


class ModelOrder(Struct):
    model: str


def routes(services: Services) -> list[Route]:
    admin = _Admin(services)
    # `path`, since a node's name may hold a slash.
    on_node = [
        Route(f"/api/nodes/{{node:path}}/{verb}", partial(handler, verb), methods=["POST"])
        for handler, verbs in (
            (admin.order_model, ("load", "unload", "pull")),
            (admin.order_drain, ("drain", "resume")),
        )
        for verb in verbs
    ]
    return [
        Route("/health", admin.health),
        Route("/ready", admin.ready),
        Route("/metrics", admin.metrics),
        Route("/api/cluster", admin.cluster),
        Route("/api/join", admin.join),
        Route("/api/requests", admin.requests),
        Route("/api/requests/{id}/cancel", admin.cancel, methods=["POST"]),
        *on_node,
    ]


@dataclass(frozen=True)
class _Admin:
    services: Services

    async def health(self, _: Request) -> Response:
        return _fresh({"status": "ok"})

    async def ready(self, _: Request) -> Response:
        if self.services.cluster.ready():
            return _fresh({"status": "ready"})
        return _fresh({"status": "no model can be served"}, 503)

    async def metrics(self, _: Request) -> Response:
        text = view.exposition(self.services.cluster, self.services.store)
        return Response(text, media_type=metrics.CONTENT_TYPE)

    async def cluster(self, request: Request) -> Response:
        overview = view.overview(self.services.cluster, self.services.store)
        return _fresh(overview | {"admin": caller_of(request.scope).admin})

    async def join(self, request: Request) -> Response:
        _need_admin(request, "Adding a node")
        return _fresh({"command": self.services.join_command})

    async def requests(self, request: Request) -> Response:
        tickets = self.services.cluster.tickets_of(caller_of(request.scope))
        return _fresh({"requests": [view.request(ticket) for ticket in tickets]})

    async def cancel(self, request: Request) -> Response:
        cluster = self.services.cluster
        return _fresh(
            {"cancelled": cluster.cancel(request.path_params["id"], caller_of(request.scope))}
        )

    async def order_model(self, verb: str, request: Request) -> Response:
        _need_admin(request, "Managing nodes")
        model = (await read_json(request, ModelOrder)).model
        registry = self.services.cluster.registry
        await orders.order_model(registry, request.path_params["node"], verb, model)
        return _fresh({"status": "ok"})

    async def order_drain(self, verb: str, request: Request) -> Response:
        _need_admin(request, "Managing nodes")
        registry = self.services.cluster.registry
        await orders.order_drain(registry, request.path_params["node"], verb == "drain")
        return _fresh({"status": "ok"})


def _need_admin(request: Request, action: str) -> None:
    if not caller_of(request.scope).admin:
        message = f"{action} needs the admin key, which `runner keys` prints on the coordinator."
        raise ApiError(403, message, code="admin_key_required")


def _fresh(value: object, status: int = 200) -> Response:
    return json_response(value, status, {"Cache-Control": "no-store"})
