"""A Redis hash, through which coordinators exchange what each also keeps on its own disk."""

from collections.abc import Awaitable, Collection, Mapping, Sequence
from typing import Any

from redis.asyncio import Redis

from coordinator.store.link import TIMEOUT_SECONDS, RedisLink


class SharedTable:
    """While Redis is down, reads give None and writes False."""

    def __init__(self, link: RedisLink, name: str, short_timeout: float) -> None:
        self._link = link
        self._short_timeout = short_timeout
        self._name = f"tutti:{name}"

    async def fields(self) -> list[bytes] | None:
        found: list[bytes] | None = await self._link.call(
            lambda redis: redis.hkeys(self._name), TIMEOUT_SECONDS
        )
        return found

    async def get(self, fields: Sequence[bytes], quickly: bool = False) -> list[bytes] | None:
        """A missing field is empty. A request that can do without the answer asks `quickly`."""
        found = await self._link.call(
            lambda redis: redis.hmget(self._name, fields),
            self._short_timeout if quickly else TIMEOUT_SECONDS,
        )
        return None if found is None else [value or b"" for value in found]

    async def update(self, values: Mapping[bytes, bytes], remove: Collection[bytes] = ()) -> bool:
        def transaction(redis: Redis) -> Awaitable[Any]:
            pipeline = redis.pipeline()
            pipeline.hset(self._name, mapping=dict(values.items()))
            if remove:
                pipeline.hdel(self._name, *remove)
            return pipeline.execute()

        return await self._link.call(transaction, TIMEOUT_SECONDS) is not None
