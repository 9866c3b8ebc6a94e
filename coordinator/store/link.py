"""The connection to Redis, which no request waits on for long."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisError

from coordinator.errors import StartupError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 2.0
_PROBE_SECONDS = 0.5
_CONNECTIONS = 32

Command = Callable[[Redis], Awaitable[Any]]


@dataclass
class _Batch:
    writes: dict[str, tuple[bytes | None, float]] = field(default_factory=dict)
    callbacks: list[Callable[[], None]] = field(default_factory=list)

    async def send(self, redis: Redis) -> None:
        pipeline = redis.pipeline(transaction=False)
        for key, (value, lifetime) in self.writes.items():
            if value is None:
                pipeline.delete(key)
            else:
                pipeline.set(key, value, px=int(lifetime * 1000))
        await pipeline.execute()


class RedisLink:
    def __init__(self, url: str) -> None:
        try:
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=_CONNECTIONS,
                # A restart leaves dead connections in the pool, which one more try replaces.
                retry=Retry(NoBackoff(), 1, (RedisConnectionError,)),
            )
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, RedisError):
            # Neither the URL nor the library's words: either may hold the password.
            raise StartupError(
                "--redis is not a Redis URL; write it as redis://[:PASSWORD@]HOST:PORT[/DB], "
                "rediss://... for TLS, or unix:///PATH"
            ) from None
        self._redis = Redis.from_pool(pool)
        self.up = True
        self._calls: dict[asyncio.Task[Any], float] = {}  # by start time, oldest first
        # One batch of writes is on its way at a time, which keeps them in order.
        self._sending: _Batch | None = None
        self._next = _Batch()

    @asynccontextmanager
    async def running(self) -> AsyncIterator["RedisLink"]:
        await self._start(_ping)
        probe = asyncio.create_task(self._probe())
        try:
            yield self
        finally:
            self.up = False
            tasks = [probe, *self._calls]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self._redis.aclose()

    async def call(self, command: Command, timeout: float) -> Any:
        """Run `command`. Return None if Redis is down or does not answer within `timeout`."""
        # A frozen Redis shows first as an unanswered call. Later ones need not find out again.
        if self._calls:
            timeout -= time.monotonic() - next(iter(self._calls.values()))
        if not self.up or timeout <= 0:
            return None
        task = self._start(command)
        done, _ = await asyncio.wait([task], timeout=timeout)
        return task.result() if done and not task.cancelled() else None

    def write(self, key: str, value: bytes | None, lifetime: float) -> None:
        """Set a key, or with None delete it, together with other writes."""
        if not self.up:
            return
        if not (self._sending or self._next.writes):
            asyncio.get_running_loop().call_soon(self._send_next)
        self._next.writes[key] = (value, lifetime)

    def after_writes(self, callback: Callable[[], None]) -> None:
        """Call back once the writes so far have arrived, or failed."""
        if batch := self._next if self._next.writes else self._sending:
            batch.callbacks.append(callback)
        else:
            callback()

    def _send_next(self, _: object = None) -> None:
        ended, batch = [self._sending], self._next
        self._sending, self._next = None, _Batch()
        if self.up and batch.writes:
            self._sending = batch
            self._start(batch.send).add_done_callback(self._send_next)
        else:
            ended.append(batch)
        for callback in [callback for each in ended if each for callback in each.callbacks]:
            callback()

    def _start(self, command: Command) -> asyncio.Task[Any]:
        task = asyncio.create_task(self._run(command))
        self._calls[task] = time.monotonic()
        task.add_done_callback(self._calls.pop)
        return task

    async def _run(self, command: Command) -> Any:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await command(self._redis)
        except (RedisError, OSError) as error:
            if self.up:
                # An error's text can quote the command, and so a model's reasoning.
                reason = str(error) if isinstance(error, RedisConnectionError) else ""
                log.warning(
                    "Redis is unavailable; going on with this coordinator's own memory",
                    extra={"fields": {"reason": reason or type(error).__name__}},
                )
            self.up = False
            return None

    async def _probe(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            if await self._start(_ping) and not self.up:
                log.info("Redis is back")
                self.up = True


async def _ping(redis: Redis) -> Any:
    # A write, since a Redis that is full or read-only still answers PING.
    return await redis.set("tutti:probe:1", b"", px=1000)
