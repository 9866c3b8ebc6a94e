"""uvicorn in the coordinator's event loop, with limits on how requests arrive."""

import asyncio
import re
import socket
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from http import HTTPStatus
from urllib.parse import unquote

import httptools
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from coordinator.api.errors import error_body
from coordinator.api.limits import MAX_HEAD_BYTES, MIN_BODY_BYTES_PER_SECOND
from coordinator.api.wire import encode
from coordinator.errors import ApiError, StartupError
from coordinator.settings import Settings
from tutti_proto.joining import join_address

_BACKLOG = 4096
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_IDLE_CONNECTION_SECONDS = 75
_SLASHES = re.compile(rb"//+")


class _Parser:
    """httptools' parser, for which a request that offers an upgrade has no body.

    We accept no upgrade, so such a head is parsed again without the offer.
    """

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        self._protocol = protocol
        self.head_again = b""
        self._reset()

    def _reset(self) -> None:
        self._parser = httptools.HttpRequestParser(self._protocol)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does

    def __getattr__(self, name: str) -> object:
        return getattr(self._parser, name)

    def feed_data(self, data: bytes) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if not self.head_again:  # CONNECT
                    raise
                data, self.head_again = self.head_again + data[upgrade.args[0] :], b""
                self._reset()

    def decline_upgrade(self, url: bytes, headers: list[tuple[bytes, bytes]]) -> bool:
        """Call when a head is complete. If it returns True, ignore this message."""
        parser = self._parser
        if parser.should_upgrade() and any(name == b"upgrade" for name, _ in headers):
            start = b"%b %b HTTP/%b" % (
                parser.get_method(),
                url,
                parser.get_http_version().encode(),
            )
            lines = [b"%b: %b" % header for header in headers if header[0] != b"upgrade"]
            self.head_again = b"\r\n".join([start, *lines, b"", b""])
        return bool(self.head_again)


class _LimitedProtocol(HttpToolsProtocol):
    """uvicorn has no limit on a request's head, and no timeout until a response has ended.

    This observes asyncio's and the parser's callbacks, and replaces only uvicorn's parser.
    """

    read_timeout: float
    parser: _Parser  # type: ignore[assignment]

    _head_bytes = 0  # since the last byte of a body, so chunk headers and trailers count too
    _target = b""  # the start of the URL that is being read
    _in_body = False
    _unanswered = 0
    _refused = False
    _deadline = 0.0
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection = transport
        self.parser = _Parser(self)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._timer is None:
            self._start_timer()
        while data and not self._refused and not self._connection.is_closing():
            if room := MAX_HEAD_BYTES - self._head_bytes:
                piece, data = data[:room], data[room:]
                self._head_bytes += len(piece)
                super().data_received(piece)
            else:
                # The rest is discarded until the deadline: closing now would reset the connection.
                message = f"The request's headers are over {MAX_HEAD_BYTES >> 10} KiB. Send less."
                self._refuse(ApiError(431, message, code="headers_too_large"))

    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        self._target = (self._target + url)[:100]
        if self._timer is None:
            self._start_timer()

    def on_headers_complete(self) -> None:
        if self.parser.decline_upgrade(self.url, self.headers):
            self._target = b""
            return
        self._head_bytes, self._in_body = 0, True
        self._unanswered += 1
        self._deadline = time.monotonic() + self.read_timeout
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        earned = self._deadline + len(body) / MIN_BODY_BYTES_PER_SECOND
        self._deadline = min(earned, time.monotonic() + self.read_timeout)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.head_again:
            return
        self._head_bytes, self._in_body, self._target = 0, False, b""
        if self._unanswered:
            self._stop_timer()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered -= 1
        super().on_response_complete()

    def _start_timer(self) -> None:
        self._deadline = time.monotonic() + self.read_timeout
        self._timer = asyncio.get_running_loop().call_later(self.read_timeout, self._check_deadline)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _check_deadline(self) -> None:
        if self._unanswered > self._in_body:  # an earlier request is still being answered
            self._start_timer()
        elif (left := self._deadline - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check_deadline)
        else:
            if self._target and not self._refused:
                message = (
                    f"The request paused for {self.read_timeout:g} s, or arrived too slowly. "
                    "Send it again, and check its Content-Length."
                )
                self._refuse(ApiError(408, message, code="request_timeout"))
            self._connection.close()

    def _refuse(self, error: ApiError) -> None:
        self._refused = True
        if self._unanswered != self._in_body:  # it has its answer, or must wait for another's
            return self._connection.close()
        body = encode(error_body(_path(self._target.partition(b"?")[0]), error))
        self._connection.write(
            b"HTTP/1.1 %d %b\r\nconnection: close\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\n\r\n%b"
            % (error.status, HTTPStatus(error.status).phrase.encode(), len(body), body)
        )


def _path(raw: bytes) -> str:
    """A base URL that ends in a slash doubles it. Escaped slashes, as in a node's name, stay."""
    return unquote(_SLASHES.sub(b"/", raw))


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command handles them: a node must drain before its coordinator stops


def http_server(app: ASGIApp, settings: Settings) -> uvicorn.Server:
    class Protocol(_LimitedProtocol):
        read_timeout = settings.read_timeout

    async def with_single_slashes(scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = _path(scope["raw_path"])  # first, so that every check sees the route's path
        await app(scope, receive, send)

    config = uvicorn.Config(
        with_single_slashes,
        http=Protocol,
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
async def serving(http: uvicorn.Server, listener: socket.socket) -> AsyncIterator[None]:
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


def listen(host: str, port: int) -> socket.socket:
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
