"""Checks the origin, key and rate limit of every HTTP request, and gives it an id."""

import re
import secrets
import traceback
from collections.abc import Awaitable

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coordinator.api.errors import as_api_error, error_response
from coordinator.errors import ApiError
from coordinator.security.caller import Caller, set_caller
from coordinator.security.key_ring import KeyRing
from coordinator.security.origins import OriginPolicy, as_local_app
from coordinator.store import Store

_ANONYMOUS = Caller(id="anonymous", admin=False)
# Load balancers probe under any host name, and these reveal nothing.
_PROBES = ("/health", "/v1/health", "/ready")
# The dashboard's own files must load before it can ask for a key.
_PUBLIC = ("/", "/openapi.json", "/favicon.ico")
_PUBLIC_FOLDER = "/static/"
# Managing, cancelling and the dashboard's rendering reach neither a model nor the web.
_UNMETERED = re.compile(r"/api/(nodes|keys|reload|pull|dashboard/(?!chat))|.*/cancel$")
_NOT_INFERENCE = re.compile(
    r"/metrics|/api/(cluster|join|requests|nodes|keys|usage|reload|browser|dashboard)"
)
_PROXY_HEADERS = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"via", b"cf-connecting-ip")


class AuthMiddleware:
    """Raw ASGI, since every streamed token passes through it."""

    def __init__(self, app: ASGIApp, origins: OriginPolicy, keys: KeyRing, store: Store) -> None:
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
            set_caller(scope, await self._caller(scope), trace_id)
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            response = error_response(scope["path"], as_api_error(error, scope))
            if isinstance(error, HTTPException):
                response.headers.update(error.headers or {})
            _clear_frames(error)
            await response(scope, receive, send_with_id)

    async def _caller(self, scope: Scope) -> Caller:
        path: str = scope["path"]
        if path in _PROBES:
            return _ANONYMOUS
        from_app = self._origins.admit(scope)
        if path in _PUBLIC or path.startswith(_PUBLIC_FOLDER):
            return _ANONYMOUS
        headers: dict[bytes, bytes] = dict(scope["headers"])
        bearer = headers.get(b"authorization", b"").partition(b" ")[2].strip()
        presented = [text for text in (bearer, headers.get(b"x-api-key")) if text]
        key = await self._keys.identify(presented, self._address_to_trust(scope, headers))
        if key.per_minute and scope["method"] == "POST" and not _UNMETERED.match(path):
            await self._check_rate(key.caller, key.per_minute)
        return as_local_app(key.caller) if from_app else key.caller

    def _address_to_trust(self, scope: Scope, headers: dict[bytes, bytes]) -> str | None:
        """The connection's own, which no header changes, if it can stand in for a key."""
        settings = self._keys.access.settings
        if not settings.trusted_subnets or _NOT_INFERENCE.match(scope["path"]):
            return None
        # A proxy inside the subnet may speak for anyone, and so may a browser under `--cors '*'`.
        if any(name.startswith(_PROXY_HEADERS) for name in headers):
            return None
        if b"origin" in headers and "*" in settings.cors_origins:
            return None
        return scope["client"][0] if scope.get("client") else None

    async def _check_rate(self, caller: Caller, per_minute: int) -> None:
        if wait := await self._store.over_rate(caller.id, per_minute):
            raise ApiError(
                429,
                f"This key is limited to {per_minute} requests a minute. Try again in {wait} s.",
                code="rate_limit_exceeded",
                retry_after=wait,
            )


def _clear_frames(error: BaseException | None) -> None:
    """An error and its frames form a cycle, which would keep the body until a rare collection."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
