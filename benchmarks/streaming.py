"""A Chat Completions client that costs far less than the server that it measures."""

import asyncio
import json
import resource
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import httptools


@dataclass
class Streamed:
    """One response. Its times are in seconds from the request."""

    status: int = 0
    node: str = ""
    first_token: float = 0.0
    seconds: float = 0.0
    body: bytearray = field(default_factory=bytearray)

    def chunks(self) -> Iterator[Any]:
        for line in self.body.split(b"\n"):
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])

    def text(self, part: str = "content") -> str:
        choices = (choice for chunk in self.chunks() for choice in chunk.get("choices", ()))
        return "".join(choice["delta"].get(part) or "" for choice in choices)

    @property
    def usage(self) -> Any:
        return next((chunk["usage"] for chunk in self.chunks() if chunk.get("usage")), None)

    @property
    def finished(self) -> bool:
        return self.status == 200 and self.body.endswith(b"data: [DONE]\n\n")


def chat(model: str, *turns: str, max_tokens: int, **fields: object) -> bytes:
    """A streamed request's body. The turns alternate, from the user's."""
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(turns)]
    body = {"model": model, "messages": messages, "max_tokens": max_tokens, "stream": True}
    return json.dumps(body | {"stream_options": {"include_usage": True}} | fields).encode()


def allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10240), most))


class Connection(asyncio.Protocol):
    """Kept alive, for one request after another. A lost one gives an unfinished response."""

    def __init__(self) -> None:
        self.response = Streamed()  # the latest, which grows as it arrives
        self._parser = httptools.HttpResponseParser(cast(Any, self))
        self._done = asyncio.Event()
        self._sent = 0.0

    @classmethod
    async def to(cls, port: int) -> "Connection":
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    async def post(self, body: bytes, key: str = "none") -> Streamed:
        self.response = Streamed()
        if not self._transport.is_closing():
            self._done.clear()
            self._sent = time.perf_counter()
            self._transport.write(
                b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n"
                b"Authorization: Bearer %b\r\nContent-Type: application/json\r\n"
                b"Content-Length: %d\r\n\r\n%b" % (key.encode(), len(body), body)
            )
            await self._done.wait()
        return self.response

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._done.set()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"x-tutti-node":
            self.response.node = value.decode()

    def on_headers_complete(self) -> None:
        self.response.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        response = self.response
        response.body += body
        if not response.first_token and body.count(b'content":"') > body.count(b'content":""'):
            response.first_token = time.perf_counter() - self._sent

    def on_message_complete(self) -> None:
        self.response.seconds = time.perf_counter() - self._sent
        self._done.set()


async def post_many(port: int, bodies: Iterator[bytes], clients: int) -> int:
    """Send all of `bodies`, `clients` at a time, and return how many did not finish."""

    async def client() -> int:
        connection = await Connection.to(port)
        failed = 0
        for body in bodies:
            failed += not (await connection.post(body)).finished
        connection.close()
        return failed

    return sum(await asyncio.gather(*(client() for _ in range(clients))))
