"""One description of an endpoint gives both its route and its entry in the OpenAPI document."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_type_hints

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from coordinator.api.body import decode_body, read_body
from coordinator.api.context import RequestContext
from coordinator.api.wire import json_response
from coordinator.services import Services

# Called with the RequestContext, and the validated body if it has a parameter `body`. It returns a
# Response or a value to send as JSON, or raises ApiError. Its docstring is its OpenAPI summary.
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[object]])


@dataclass(frozen=True, eq=False)
class Endpoint:
    method: str
    path: str
    handler: Callable[..., Awaitable[object]]
    body: type | None = None
    reply: Any = None  # the type of a whole reply
    streams: str | None = None  # the media type of a streamed one
    field_names: Mapping[str, str] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()  # other paths at which it answers

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path, *self.aliases)

    def route(self, services: Services, path: str | None = None) -> Route:
        return Route(path or self.path, _App(self, services), methods=[self.method])


class APIRouter(list[Endpoint]):
    """`field_names` maps the Chat Completions fields that workers name in errors to a dialect's."""

    def __init__(self, **field_names: str) -> None:
        self._field_names = field_names

    def add(
        self,
        method: str,
        path: str,
        reply: Any = None,
        streams: str | None = None,
        aliases: tuple[str, ...] = (),
        **names: str,
    ) -> Callable[[Handler], Handler]:
        """`reply` defaults to the handler's return type. `names` adds to the field names."""

        def register(handler: Handler) -> Handler:
            types = get_type_hints(handler)
            described = (types.get("body"), reply or types["return"], streams)
            self.append(
                Endpoint(method, path, handler, *described, self._field_names | names, aliases)
            )
            return handler

        return register


@dataclass(frozen=True)
class _App:
    """Raw ASGI: for a plain function Starlette wraps `send`, which every token goes through."""

    endpoint: Endpoint
    services: Services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        result = await self._handle(Request(scope, receive))
        response = result if isinstance(result, Response) else json_response(result)
        await response(scope, receive, send)

    async def _handle(self, http: Request) -> object:
        endpoint = self.endpoint
        if endpoint.body is None:
            return await endpoint.handler(RequestContext(self.services, http, endpoint.field_names))
        data = await read_body(http)
        ctx = RequestContext(self.services, http, endpoint.field_names, len(data))
        return await endpoint.handler(ctx, await decode_body(data, endpoint.body))
