"""One description of an endpoint gives both its route and its entry in the OpenAPI document."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from coordinator.api.body import read_json
from coordinator.api.context import RequestContext
from coordinator.api.wire import json_response
from coordinator.services import Services


@dataclass(frozen=True, eq=False)
class Endpoint:
    method: str
    path: str
    # Called with the RequestContext, then the body if there is one. It returns a Response or a
    # value to send as JSON, or raises ApiError. Its docstring is its summary in /openapi.json.
    handler: Callable[..., Awaitable[object]]
    body: type | None = None
    reply: Any = None  # the type of a whole reply
    streams: str | None = None  # the media type of a streamed one
    # This dialect's names for the Chat Completions fields by which workers report a fault.
    field_names: Mapping[str, str] = field(default_factory=dict)

    def route(self, services: Services) -> Route:
        return Route(self.path, _App(self, services), methods=[self.method])


@dataclass(frozen=True)
class _App:
    """Raw ASGI: for a plain function Starlette wraps `send`, which every token goes through."""

    endpoint: Endpoint
    services: Services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint, http = self.endpoint, Request(scope, receive)
        ctx = RequestContext(self.services, http, endpoint.field_names)
        body: list[object] = [await read_json(http, endpoint.body)] if endpoint.body else []
        result = await endpoint.handler(ctx, *body)
        del body  # a stream may last for hours
        response = result if isinstance(result, Response) else json_response(result)
        await response(scope, receive, send)
