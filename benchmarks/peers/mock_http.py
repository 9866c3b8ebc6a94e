"""The mock worker's engine behind HTTP, which is how sglang-router reaches a worker.

python -m benchmarks.peers.mock_http PORT SLOTS TOKENS_A_SECOND
"""

import asyncio
import gc
import json
import sys
from typing import Any, cast

import httptools
import uvloop

from benchmarks.mock_engine import WORD, MockEngine, Pace
from benchmarks.mock_worker import MODEL
from tutti_proto import generation_pb2 as pb

_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nTransfer-Encoding: chunked\r\n\r\n"
_ABOUT = {"model_path": MODEL, "served_model_name": MODEL, "is_generation": True}


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _event(delta: dict[str, str], finish: str | None) -> bytes:
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    about = {"id": "chatcmpl-" + "0" * 24, "object": "chat.completion.chunk", "created": 1 << 30}
    event = json.dumps(about | {"model": MODEL, "choices": [choice]}, separators=(",", ":"))
    return f"data: {event}\n\n".encode()


_TOKEN = _chunk(_event({"content": WORD}, None))
_END = _chunk(_event({}, "length") + b"data: [DONE]\n\n") + _chunk(b"")


class _Connection(asyncio.Protocol):
    """It has one request at a time, so its own id serves as the request's."""

    def __init__(self, engine: MockEngine, transports: dict[int, asyncio.Transport]) -> None:
        self._engine, self._transports = engine, transports
        self._parser = httptools.HttpRequestParser(cast(Any, self))
        self._body = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transports[id(self)] = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._engine.cancel(id(self))
        del self._transports[id(self)]

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:  # the router tries gRPC too
            self._transports[id(self)].close()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        write = self._transports[id(self)].write
        if not self._body:
            write(_HEAD % b"application/json" + _chunk(json.dumps(_ABOUT).encode()) + _chunk(b""))
            return
        body, self._body = json.loads(self._body), bytearray()
        chat = pb.Chat(messages=[pb.Message(content=each["content"]) for each in body["messages"]])
        write(_HEAD % b"text/event-stream")
        limit = body.get("max_tokens") or body["max_completion_tokens"]
        self._engine.submit(pb.Request(id=id(self), chat=chat, max_tokens=limit))


async def _serve(port: int, slots: int, decode_speed: int) -> None:
    transports: dict[int, asyncio.Transport] = {}

    def send(updates: list[pb.Update]) -> None:
        for update in updates:
            if update.content and not (transport := transports[update.id]).is_closing():
                transport.write(_TOKEN + _END if update.HasField("finish") else _TOKEN)

    engine = MockEngine(Pace(slots, decode_speed), send)
    await asyncio.get_running_loop().create_server(
        lambda: _Connection(engine, transports), "127.0.0.1", port, backlog=slots
    )
    gc.freeze()
    await engine.run()


if __name__ == "__main__":
    uvloop.run(_serve(*map(int, sys.argv[1:])))
