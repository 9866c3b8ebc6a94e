"""Records in Redis, where every coordinator finds them."""

from typing import Any

from coordinator.errors import ApiError
from coordinator.store.link import TIMEOUT_SECONDS, Command, RedisLink

_PREFIX = "tutti:responses:1:"
_LONGEST_SECONDS = 1e10  # Redis refuses an expiry that overflows


class RedisBackend:
    def __init__(self, link: RedisLink) -> None:
        self._link = link

    async def put(self, key: str, lifetime: float, record: bytes) -> bool:
        """Returns whether Redis has it."""
        milliseconds = max(int(min(lifetime, _LONGEST_SECONDS) * 1000), 1)
        stored = await self._link.call(
            lambda redis: redis.set(_PREFIX + key, record, px=milliseconds), TIMEOUT_SECONDS
        )
        return bool(stored)

    async def get(self, key: str) -> bytes | None:
        # MGET, whose list tells a missing key from a missing answer.
        record: bytes | None = (await self._call(lambda redis: redis.mget([_PREFIX + key])))[0]
        return record

    async def delete(self, key: str) -> bool:
        return bool(await self._call(lambda redis: redis.delete(_PREFIX + key)))

    async def _call(self, command: Command) -> Any:
        answer = await self._link.call(command, TIMEOUT_SECONDS)
        if answer is None:
            message = "Redis, which holds the stored responses, is unavailable. Try again shortly."
            raise ApiError(503, message, code="store_unavailable", retry_after=1)
        return answer
