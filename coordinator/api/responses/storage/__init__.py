"""Stored responses: in SQLite, or with several coordinators in Redis."""

import asyncio
import time
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from coordinator.api.responses.items import Item
from coordinator.api.responses.response import ResponseObject
from coordinator.api.responses.storage.record import Record, WebResult, pack, unpack
from coordinator.api.responses.storage.sqlite import SqliteBackend
from coordinator.errors import ApiError
from coordinator.security.caller import Caller
from coordinator.services import Services
from coordinator.settings import Settings

if TYPE_CHECKING:
    from coordinator.api.responses.storage.redis import RedisBackend

FILE_NAME = "responses.sqlite3"
_SWEEP_SECONDS = 3600


class ResponseStore:
    """With Redis, the file holds only what was stored while Redis was down, or before it came."""

    def __init__(self, settings: Settings, shared: "RedisBackend | None") -> None:
        self._days = settings.response_days
        self._lifetime = settings.response_days * 86400
        self._local = SqliteBackend(settings.home / FILE_NAME)
        self._shared = shared
        self._sweeper = asyncio.create_task(self._sweep())

    async def put(
        self,
        caller: Caller,
        response: ResponseObject,
        given: list[Item],
        seen: dict[str, WebResult],
        events: int,
    ) -> None:
        key, now = key_of(caller, response.id), time.time()
        data = await asyncio.to_thread(pack, now, response, given, seen, events)
        if not (self._shared and await self._shared.put(key, self._lifetime, data)):
            await self._local.put(key, now, data)
        elif response.background:  # which may have begun while Redis was down
            with suppress(ApiError):
                await self._local.delete(key, 0)

    async def get(self, caller: Caller, response_id: str) -> Record | None:
        key = key_of(caller, response_id)
        data = await self._local.get(key) or (self._shared and await self._shared.get(key))
        if not data:
            return None
        record = await asyncio.to_thread(unpack, data)
        return record if record.stored_at >= self._oldest_kept() else None

    async def delete(self, caller: Caller, response_id: str) -> bool:
        key = key_of(caller, response_id)
        # From both, since a write to Redis may have arrived after we gave up on it.
        shared = bool(self._shared and await self._shared.delete(key))
        return await self._local.delete(key, self._oldest_kept()) or shared

    async def require(self, caller: Caller, response_id: str) -> Record:
        if record := await self.get(caller, response_id):
            return record
        raise self.missing(response_id)

    def missing(self, response_id: str) -> ApiError:
        message = self.not_found(response_id)
        return ApiError(404, message, field="response_id", code="response_not_found")

    def not_found(self, response_id: str) -> str:
        return (
            f"No response {response_id!r:.80} is stored for this key. Responses are kept for "
            f"{self._days:g} days from their end, unless `store` was false or they failed."
        )

    def _oldest_kept(self) -> float:
        return time.time() - self._lifetime

    async def _sweep(self) -> None:
        while True:
            with suppress(ApiError):  # which has been logged
                await self._local.sweep(self._oldest_kept())
            await asyncio.sleep(min(max(self._lifetime, 1), _SWEEP_SECONDS))


@cache
def response_store(services: Services) -> ResponseStore:
    """A coordinator's one store, which from now on deletes what has expired."""
    if not services.settings.redis:
        return ResponseStore(services.settings, None)
    # The Redis client takes time and memory to import, which one coordinator need not spend.
    from coordinator.api.responses.storage.redis import RedisBackend
    from coordinator.store.shared import SharedStore

    assert isinstance(services.store, SharedStore)
    return ResponseStore(services.settings, RedisBackend(services.store.link))


def key_of(caller: Caller, response_id: str) -> str:
    return f"{caller.id}:{response_id[:100]}"
