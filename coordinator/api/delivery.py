"""Carries replies to the client, streamed or whole. Raw ASGI, to be cheap for each token."""

import asyncio
import string
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping, Sequence
from typing import Protocol
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from coordinator.api.errors import as_api_error, error_response, renamed
from coordinator.api.fold import joined
from coordinator.api.wire import json_response
from coordinator.errors import ApiError
from coordinator.events import Event, Finished, Idle, Output, Started

# Open WebUI fails on a line over 128 KiB, and JSON spends up to 6 bytes on a character.
MAX_CHUNK_TEXT = 8192
_MAX_CHUNK_LOGPROBS = 16
_HEADER_SAFE = string.punctuation.replace("%", "")


class Source(Protocol):
    """One reply's events. Raises ApiError if it is refused or fails."""

    def __aiter__(self) -> AsyncIterator[Event]: ...

    def cancel(self) -> None:
        """Stop generating, and wake the iterator. May be called again, and after the end."""


class Writer(Protocol):
    """A dialect's way to write the replies to one HTTP request."""

    media_type: str

    def write(self, event: Event, choice: int) -> bytes:
        """The stream's bytes for this event, or none. Idle may come before Started."""

    def fail(self, error: ApiError) -> bytes:
        """The error event that ends a stream."""

    def whole(self, replies: Sequence[Sequence[Event]]) -> object:
        """The JSON body for each choice's events, from Started to Finished, without Idle."""


class Delivery(Response):
    """Holds the headers until the first event, so that a refusal has its true status."""

    def __init__(
        self,
        sources: Sequence[Source],
        writer: Writer,
        stream: bool,
        field_names: Mapping[str, str],
    ) -> None:
        self._sources = sources
        self._writer = writer
        self._stream = stream
        self._field_names = field_names
        self._headers_sent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.ensure_future(self._cancel_on_disconnect(receive))
        try:
            if self._stream:
                await self._send_stream(send)
            else:
                await (await self._whole())(scope, receive, send)
        except Exception as caught:
            self._cancel()
            error = renamed(as_api_error(caught), self._field_names)
            if self._headers_sent:
                await send({"type": "http.response.body", "body": self._writer.fail(error)})
            else:
                await error_response(scope["path"], error)(scope, receive, send)
        finally:
            watcher.cancel()
            self._cancel()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        await disconnected(receive)
        self._cancel()

    def _cancel(self) -> None:
        for source in self._sources:
            source.cancel()

    async def _whole(self) -> Response:
        replies: list[list[Event]] = [[] for _ in self._sources]
        await _together([_collect(s, into) for s, into in zip(self._sources, replies, strict=True)])
        return json_response(self._writer.whole(replies), headers=_node_header(replies[0][0]))

    async def _send_stream(self, send: Send) -> None:
        streams = [aiter(source) for source in self._sources]
        first = await anext(streams[0], None)
        if first is None:
            raise _unfinished()
        headers = _node_header(first) | {
            "content-type": f"{self._writer.media_type}; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})
        self._headers_sent = True
        opening = self._writer.write(first, 0)
        await send({"type": "http.response.body", "body": opening, "more_body": True})
        await _together([self._pump(events, i, send) for i, events in enumerate(streams)])
        await send({"type": "http.response.body"})

    async def _pump(self, events: AsyncIterator[Event], choice: int, send: Send) -> None:
        write = self._writer.write
        event = None
        async for event in events:
            if type(event) is Output and (
                event.logprobs or len(event.content) + len(event.reasoning) > MAX_CHUNK_TEXT
            ):
                body = b"".join([write(piece, choice) for piece in _pieces(event)])
            else:
                body = write(event, choice)
            if body:
                await send({"type": "http.response.body", "body": body, "more_body": True})
        if not isinstance(event, Finished):
            raise _unfinished()


async def disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def split_text(text: str) -> list[str]:
    return [text[at : at + MAX_CHUNK_TEXT] for at in range(0, len(text), MAX_CHUNK_TEXT)]


def _pieces(output: Output) -> Iterator[Output]:
    step = _MAX_CHUNK_LOGPROBS
    logprobs = [output.logprobs[at : at + step] for at in range(0, len(output.logprobs), step)]
    for text in split_text(output.reasoning):
        yield Output(reasoning=text)
    for text in split_text(output.content):
        yield Output(content=text, logprobs=logprobs.pop(0) if logprobs else ())
    for rest in logprobs:
        yield Output(logprobs=rest)
    if output.calls:
        yield Output(calls=output.calls)


async def _collect(source: Source, into: list[Event]) -> None:
    async for event in source:
        if type(event) is not Idle and not (into and joined(into[-1], event)):
            into.append(event)
    if not (into and isinstance(into[-1], Finished)):
        raise _unfinished()


async def _together(work: Sequence[Awaitable[None]]) -> None:
    """Run all until done, or until the first failure, which stops the rest.

    Even one gets a task of its own, so that a token does not resume every layer of the ASGI app.
    """
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _node_header(first: Event) -> dict[str, str]:
    if not isinstance(first, Started):
        return {}
    return {"x-tutti-node": quote(first.node, safe=_HEADER_SAFE)}


def _unfinished() -> ApiError:
    return ApiError(503, "The reply was cancelled before it finished.", code="cancelled")
