"""Responses that run without a client, and that any coordinator can read, stream or cancel.

A response is stored when it is queued, and again when it ends. In between, its coordinator renews
a lease in the shared store, so one whose record is running and whose lease is gone has failed.
A streamed one also puts each event there, under its number. The lease ends after all else.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from starlette.responses import Response, StreamingResponse

from coordinator.api.context import RequestContext
from coordinator.api.errors import as_api_error, renamed
from coordinator.api.limits import MAX_BODY_BYTES
from coordinator.api.responses.generation import ResponseGenerator
from coordinator.api.responses.response import failure_of
from coordinator.api.responses.storage import key_of, response_store
from coordinator.api.responses.storage.record import Record
from coordinator.api.responses.writer import error_fields
from coordinator.api.wire import SSE, encode, sse_event
from coordinator.errors import ApiError
from coordinator.events import Finished, Started
from coordinator.security.caller import Caller
from coordinator.services import Services
from coordinator.store import CacheLimits

# For one key, on one coordinator. All keys together get four times as much.
MAX_RUNS = 64
_MAX_BYTES = 2 * MAX_BODY_BYTES
_SHARES = 4
_LEASES = CacheLimits(max_bytes=4 << 20, lifetime=10, timeout=1.0)
_EVENTS = CacheLimits(max_bytes=128 << 20, lifetime=3600, timeout=1.0)
_RENEW_SECONDS = 0.5
_POLL_SECONDS = 0.05
_CLOSE_SECONDS = 5
_BATCH = 64


class _Lease(Struct):
    started: bool = False  # a worker has accepted it
    events: int = 0


@dataclass(eq=False)
class _Run:
    ctx: RequestContext
    key: str
    generator: ResponseGenerator
    lease: _Lease
    error: ApiError | None = None


class BackgroundRuns:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._store = response_store(services)
        self._leases = services.store.cache("background-leases:1", _LEASES)
        self._cancels = services.store.cache("background-cancels:1", _LEASES)
        self._events = services.store.cache("background-events:1", _EVENTS)
        self._runs: dict[str, _Run] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(
        self, ctx: RequestContext, response_id: str, generator: ResponseGenerator
    ) -> bytes:
        """Returns the queued response, as JSON."""
        self._check_room(ctx)
        run = _Run(ctx, key_of(ctx.caller, response_id), generator, _Lease())
        self._runs[run.key] = run
        try:
            queued = await generator.queue()
        except BaseException:
            del self._runs[run.key]
            raise
        self._publish(run, generator.writer.flush())
        task = asyncio.create_task(self._run(run))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return queued

    async def current(self, caller: Caller, response_id: str) -> Record:
        """The stored record, with the status that its response has now."""
        key = key_of(caller, response_id)
        record = await self._store.require(caller, response_id)
        lease = await self._lease(key) if record.running else None
        if record.running and not lease:
            if self._services.store.state != "embedded":
                await asyncio.sleep(2 * _RENEW_SECONDS)  # Redis may only just have come back
                lease = await self._lease(key)
            record = await self._store.require(caller, response_id)  # it may only just have ended
        if not record.running:
            return record
        if lease:
            return _with(record, status="in_progress") if lease.started else record
        return _with(record, status="failed", error=failure_of(_lost()))

    async def cancel(self, caller: Caller, response_id: str) -> None:
        """Returns once the response is not running, here or elsewhere."""
        key, deadline = key_of(caller, response_id), time.monotonic() + 2 * _LEASES.lifetime
        while await self._lease(key):
            if run := self._runs.get(key):
                run.generator.cancel()
            else:
                self._cancels.put(key, b"1")
            if time.monotonic() > deadline:
                message = "The response has not stopped yet. Try again shortly."
                raise ApiError(503, message, code="store_unavailable", retry_after=1)
            await asyncio.sleep(_POLL_SECONDS)

    async def stream(self, ctx: RequestContext, response_id: str, first: int) -> Response:
        """The events from number `first` on. A reader that leaves does not cancel the response."""
        events = self._follow(ctx.caller, response_id, first)
        opening = await anext(events, b"")  # before the headers, so that a refusal has its status

        async def body() -> AsyncIterator[bytes]:
            yield opening
            async for chunk in events:
                yield chunk

        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        return StreamingResponse(body(), headers=headers, media_type=SSE)

    async def close(self) -> None:
        """End what still runs, and wait until all is stored."""
        for run in self._runs.values():
            run.error = _lost()
            run.generator.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSE_SECONDS)

    def _check_room(self, ctx: RequestContext) -> None:
        everyones = [run.ctx for run in self._runs.values()]
        own = [each for each in everyones if each.caller.id == ctx.caller.id]
        for held, shares, who in ((own, 1, "This key"), (everyones, _SHARES, "The coordinator")):
            size = sum(each.size for each in held) + ctx.size
            if len(held) >= shares * MAX_RUNS or (held and size > shares * _MAX_BYTES):
                message = (
                    f"{who} may run {shares * MAX_RUNS} background responses at a time, with "
                    f"{shares * _MAX_BYTES >> 20} MiB of input. Wait for one to end, or cancel one."
                )
                raise ApiError(429, message, code="rate_limit_exceeded", retry_after=1)

    async def _run(self, run: _Run) -> None:
        renewing = asyncio.create_task(self._renew(run))
        try:
            if not await self._generate(run):
                writer, error = run.generator.writer, run.error
                failed = error and error.code != "cancelled"
                last = writer.fail(error) if error and failed else writer.cancel()
                with suppress(ApiError):  # which has been logged; the response then reads as lost
                    await run.generator.store(writer.events)
                self._publish(run, last)
        finally:
            renewing.cancel()
            self._leases.put(run.key, b"")
            del self._runs[run.key]

    async def _generate(self, run: _Run) -> bool:
        """Returns whether the response came to its end, and so has stored itself."""
        event = None
        try:
            async for event in run.generator:
                run.lease.started |= isinstance(event, Started)
                self._publish(run, run.generator.writer.flush())
        except Exception as error:
            run.generator.cancel()
            run.error = renamed(as_api_error(error, run.ctx.http.scope), run.ctx.field_names)
        return isinstance(event, Finished)

    async def _renew(self, run: _Run) -> None:
        while True:
            self._leases.put(run.key, encode(run.lease))
            await asyncio.sleep(_RENEW_SECONDS)
            if any(await self._cancels.get([run.key])):
                run.generator.cancel()

    def _publish(self, run: _Run, events: bytes) -> None:
        for event in events.split(b"\n\n")[:-1]:
            self._events.put(f"{run.key}:{run.lease.events}", event + b"\n\n")
            run.lease.events += 1

    async def _lease(self, key: str) -> _Lease | None:
        if run := self._runs.get(key):
            return replace(run.lease)
        [lease] = await self._leases.get([key])
        return msgspec.json.decode(lease, type=_Lease) if lease else None

    async def _follow(self, caller: Caller, response_id: str, number: int) -> AsyncIterator[bytes]:
        """Yields at once, if only a keep-alive. After that, an error is an event."""
        key, sent_at = key_of(caller, response_id), 0.0
        record = None  # read once the lease is gone
        try:
            while True:
                lease = await self._lease(key)  # first: the events that it counts are then there
                found = await self._events.get([f"{key}:{number + i}" for i in range(_BATCH)])
                events = list(filter(None, takewhile(bool, found)))
                if not events and lease and number < lease.events:
                    raise _expired(number)
                if not events and not lease:
                    if record:
                        break
                    record = await self.current(caller, response_id)
                    continue
                record, number = None, number + len(events)
                if events or time.monotonic() - sent_at >= self._services.settings.keep_alive:
                    sent_at = time.monotonic()
                    yield b"".join(events) or b": keep-alive\n\n"
                await asyncio.sleep(0 if len(events) == _BATCH or not lease else _POLL_SECONDS)
            if record.running:
                yield _event("error", number, **error_fields(_lost()))
                yield _event("response.failed", number + 1, response=record.response)
            elif number < record.events:
                raise _expired(number)
        except ApiError as error:
            if not sent_at:
                raise
            yield _event("error", number, **error_fields(error))


@cache
def background_runs(services: Services) -> BackgroundRuns:
    return BackgroundRuns(services)


def _with(record: Record, **fields: object) -> Record:
    response = msgspec.json.decode(record.response, type=dict[str, msgspec.Raw])
    return replace(record, response=msgspec.Raw(encode({**response, **fields})))


def _event(kind: str, number: int, **fields: object) -> bytes:
    return sse_event(kind, {"type": kind, "sequence_number": number, **fields})


def _lost() -> ApiError:
    message = "The coordinator stopped, or could not store the response. Send the request again."
    return ApiError(503, message, code="stopping")


def _expired(number: int) -> ApiError:
    message = f"Event {number} is no longer kept. Get the response without `stream`."
    return ApiError(410, message, field="starting_after", code="events_expired")
