"""Sends replies to the client, streamed or whole. Raw ASGI, which costs least for each token."""

import asyncio
import string
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping, Sequence
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from coordinator.api.errors import as_api_error, renamed
from coordinator.api.wire import json_response
from coordinator.api.writer import MAX_CHUNK_TEXT, Writer, joined, split_text
from coordinator.errors import ApiError
from coordinator.events import Event, EventStream, Finished, Idle, Output, Started

_MAX_CHUNK_LOGPROBS = 16
_INLINE_LOGPROBS = 256  # each may have 20 alternatives
_HEADER_SAFE = string.punctuation.replace("%", "")


class GenerationResponse(Response):
    """Holds the headers until the first event, so that a refusal has its true status."""

    def __init__(
        self,
        choices: Sequence[EventStream],
        writer: Writer,
        stream: bool,
        field_names: Mapping[str, str],
        warnings: Sequence[str],
    ) -> None:
        self._choices = choices
        self._writer = writer
        self._stream = stream
        self._field_names = field_names
        self._warnings = warnings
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
            error = renamed(as_api_error(caught, scope), self._field_names)
            if not self._headers_sent:
                raise error from None
            await send({"type": "http.response.body", "body": self._writer.fail(error)})
        finally:
            watcher.cancel()
            self._cancel()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        await disconnected(receive)
        self._cancel()

    def _cancel(self) -> None:
        for events in self._choices:
            events.cancel()

    async def _whole(self) -> Response:
        replies: list[list[Event]] = [[] for _ in self._choices]
        await _run_all([_collect(s, into) for s, into in zip(self._choices, replies, strict=True)])
        for events in replies:
            self._add_warnings(events[-1])
        logprobs = sum(len(e.logprobs) for events in replies for e in events if type(e) is Output)
        if logprobs > _INLINE_LOGPROBS:
            body = await asyncio.to_thread(self._writer.whole, replies)
        else:
            body = self._writer.whole(replies)
        return json_response(body, headers=_node_header(replies[0][0]))

    async def _send_stream(self, send: Send) -> None:
        iterators = [aiter(events) for events in self._choices]
        first = await anext(iterators[0], None)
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
        await _run_all([self._forward(events, i, send) for i, events in enumerate(iterators)])
        await send({"type": "http.response.body"})

    async def _forward(self, events: AsyncIterator[Event], choice: int, send: Send) -> None:
        write = self._writer.write
        event = None
        async for event in events:
            if type(event) is not Output:
                body = write(self._add_warnings(event), choice)
            elif len(event.logprobs) > _INLINE_LOGPROBS:
                body = await asyncio.to_thread(self._write_pieces, event, choice)
            elif event.logprobs or len(event.content) + len(event.reasoning) > MAX_CHUNK_TEXT:
                body = self._write_pieces(event, choice)
            else:
                body = write(event, choice)
            if body:
                await send({"type": "http.response.body", "body": body, "more_body": True})
        if not isinstance(event, Finished):
            raise _unfinished()

    def _write_pieces(self, output: Output, choice: int) -> bytes:
        return b"".join([self._writer.write(piece, choice) for piece in _pieces(output)])

    def _add_warnings(self, event: Event) -> Event:
        if isinstance(event, Finished):
            event.warnings = [*self._warnings, *event.warnings]
        return event


async def disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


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


async def _collect(events: EventStream, into: list[Event]) -> None:
    async for event in events:
        if type(event) is not Idle and not (into and joined(into[-1], event)):
            into.append(event)
    if not (into and isinstance(into[-1], Finished)):
        raise _unfinished()


async def _run_all(work: Sequence[Awaitable[None]]) -> None:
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
