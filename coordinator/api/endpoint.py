"""One description of an endpoint gives both its route and its entry in the OpenAPI document."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from coordinator.api.body import read_json
from coordinator.api.errors import as_api_error, error_response
from coordinator.api.exchange import Exchange
from coordinator.api.wire import json_response
from coordinator.services import Services


@dataclass(frozen=True, eq=False)
class Endpoint:
    method: str
    path: str
    # Called with the Exchange, then the body if there is one. It returns a Response or a value to
    # send as JSON, or raises ApiError. Its docstring is the summary in the OpenAPI document.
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
    """Raw ASGI: around a plain function, Starlette would put a layer in every token's way."""

    endpoint: Endpoint
    services: Services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._respond(Request(scope, receive))
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        endpoint = self.endpoint
        exchange = Exchange(self.services, request, endpoint.field_names)
        try:
            body: list[object] = [await read_json(request, endpoint.body)] if endpoint.body else []
            result = await endpoint.handler(exchange, *body)
            return result if isinstance(result, Response) else json_response(result)
        except Exception as error:
            return error_response(endpoint.path, as_api_error(error))
