"""What every HTTP request passes before its route: origin, key and rate."""

import logging
import secrets
from collections.abc import Awaitable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coordinator.api.errors import error_response
from coordinator.errors import ApiError
from coordinator.security.caller import LOCAL, Caller, admit
from coordinator.security.keys import KeyRing
from coordinator.security.origins import OriginPolicy
from coordinator.store import Store

log = logging.getLogger(__name__)

_ANONYMOUS = Caller(id="anonymous", admin=False)
# Load balancers probe under any host name, and these reveal nothing.
_PROBES = ("/health", "/ready")
# The dashboard's own files must load before it can ask for a key.
_PUBLIC = ("/", "/openapi.json", "/favicon.ico")
_PUBLIC_FOLDER = "/static/"
# Drawing a reply takes many calls, none of which reaches a model or the web.
_UNMETERED_FOLDER = "/api/dashboard/"


class Gate:
    """Raw ASGI, since it also stands in the path of every streamed token."""

    def __init__(
        self, app: ASGIApp, origins: OriginPolicy, keys: KeyRing | None, store: Store
    ) -> None:
        self._app = app
        self._origins = origins
        self._keys = keys
        self._store = store

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        trace_id = "req_" + secrets.token_hex(12)
        started = False

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal started
            if not started:
                started = True
                message["headers"] = [*message["headers"], (b"x-request-id", trace_id.encode())]
            return send(message)

        scope["app"] = self  # makes the router raise for 404 and 405, instead of writing plain text
        try:
            admit(scope, await self._caller(scope), trace_id)
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            response = error_response(scope["path"], _explain(error, scope, trace_id))
            if isinstance(error, HTTPException):
                response.headers.update(error.headers or {})
            await response(scope, receive, send_with_id)

    async def _caller(self, scope: Scope) -> Caller:
        path: str = scope["path"]
        if path in _PROBES:
            return _ANONYMOUS
        headers: dict[bytes, bytes] = dict(scope["headers"])
        origin = headers.get(b"origin")
        self._origins.check(
            headers.get(b"host", b"").decode("latin-1"),
            None if origin is None else origin.decode("latin-1"),
        )
        if self._keys is None:
            return LOCAL
        if path in _PUBLIC or path.startswith(_PUBLIC_FOLDER):
            return _ANONYMOUS
        bearer = headers.get(b"authorization", b"").partition(b" ")[2].strip()
        key = self._keys.identify([bearer, headers.get(b"x-api-key", b"")])
        metered = scope["method"] == "POST" and not path.startswith(_UNMETERED_FOLDER)
        if key.per_minute and metered:
            await self._meter(key.caller, key.per_minute)
        return key.caller

    async def _meter(self, caller: Caller, per_minute: int) -> None:
        if wait := await self._store.over_rate(caller.id, per_minute):
            raise ApiError(
                429,
                f"This key is limited to {per_minute} requests a minute. Try again in {wait} s.",
                code="rate_limit_exceeded",
                retry_after=wait,
            )


def _explain(error: Exception, scope: Scope, trace_id: str) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        asked = f"{scope['method']} {scope['path'][:200]}"
        return ApiError(
            error.status_code, f"{error.detail}: {asked}. /openapi.json lists the routes."
        )
    log.error("a route failed", exc_info=error, extra={"fields": {"request": trace_id}})
    return ApiError(500, f"The coordinator failed. Its log has the cause, under {trace_id}.")
