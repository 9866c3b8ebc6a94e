"""One description of an endpoint gives both its route and its entry in the OpenAPI document."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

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
        async def serve(request: Request) -> Response:
            exchange = Exchange(services, request, self.field_names)
            try:
                body: list[object] = [await read_json(request, self.body)] if self.body else []
                result = await self.handler(exchange, *body)
                return result if isinstance(result, Response) else json_response(result)
            except Exception as error:
                return error_response(self.path, as_api_error(error))

        return Route(self.path, serve, methods=[self.method])
