"""`/health` and `/ready` for a node, which otherwise has no HTTP port."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from http import HTTPStatus

from runner.errors import RunnerError

_REQUEST_SECONDS = 5


@asynccontextmanager
async def serve_health(host: str, port: int, ready: Callable[[], bool]) -> AsyncIterator[None]:
    """Answers come from the supervisor's own loop, so one that hangs fails `/health`."""

    def status_of(head: bytes) -> HTTPStatus:
        match head.split(b" ")[1:2]:
            case [b"/health"]:
                return HTTPStatus.OK
            case [b"/ready"]:
                return HTTPStatus.OK if ready() else HTTPStatus.SERVICE_UNAVAILABLE
        return HTTPStatus.NOT_FOUND

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError):
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _REQUEST_SECONDS)
            status = status_of(head)
            writer.write(f"HTTP/1.0 {status} {status.phrase}\r\nContent-Length: 0\r\n\r\n".encode())

    try:
        server = await asyncio.start_server(answer, host, port)
    except OSError as error:
        raise RunnerError(
            f"cannot answer probes ({error.strerror}): change --probe-port or --host"
        ) from None
    with closing(server):
        yield
