"""State that coordinators share: embedded for one, in Redis for several."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from coordinator.settings import Settings
from coordinator.store.embedded import CacheLimits, ExpiringCache, Store

__all__ = ["CacheLimits", "ExpiringCache", "Store", "open_store"]


@asynccontextmanager
async def open_store(settings: Settings) -> AsyncIterator[Store]:
    if not settings.redis:
        yield Store()
        return
    # The Redis client takes time and memory to import, which one coordinator need not spend.
    from coordinator.store.link import RedisLink
    from coordinator.store.shared import SharedStore

    async with RedisLink(settings.redis).running() as link:
        yield SharedStore(link)
