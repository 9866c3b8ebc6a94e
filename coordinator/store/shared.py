"""The store of several coordinators. Each also keeps its own part, and goes on with that."""

import time
from collections.abc import Callable, Sequence

from coordinator.store.embedded import CacheLimits, ExpiringCache, Store
from coordinator.store.link import TIMEOUT_SECONDS, RedisLink
from coordinator.store.table import SharedTable

_MEMBERS = "tutti:coordinators:1"
_MEMBER_SECONDS = 10
_SHORT_TIMEOUT = 0.25

# Both scripts read Redis's clock, so the coordinators' clocks need not agree.
_NOW = "local clock = redis.call('TIME'); local now = clock[1] + clock[2] / 1e6\n"
_OVER_RATE = f"""{_NOW}
local debt = math.max((redis.call('GET', KEYS[1]) or 0) - now, 0) + 60 / ARGV[1]
if debt > 60.0001 then return math.ceil(debt - 60) end
redis.call('SET', KEYS[1], string.format('%.6f', now + debt), 'EX', 61)
return 0
"""
_ANNOUNCE = f"""{_NOW}
redis.call('ZADD', KEYS[1], now, ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now - {_MEMBER_SECONDS})
redis.call('EXPIRE', KEYS[1], {_MEMBER_SECONDS})
return redis.call('ZRANGE', KEYS[1], 0, -1)
"""


class SharedCache(ExpiringCache):
    """What a coordinator evicts it also deletes from Redis, so its limits bind there too."""

    def __init__(self, link: RedisLink, name: str, limits: CacheLimits) -> None:
        super().__init__(limits)
        self._link = link
        self._prefix = f"tutti:{name}:"

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        values = await super().get(keys)
        missing = [index for index, value in enumerate(values) if value is None]
        if missing:
            names = [self._prefix + keys[index] for index in missing]
            found = await self._link.call(lambda redis: redis.mget(names), self._limits.timeout)
            for index, value in zip(missing, found or (), strict=False):
                values[index] = value
        return values

    def when_shared(self, callback: Callable[[], None]) -> None:
        self._link.after_writes(callback)

    def _written(self, key: str, value: bytes | None) -> None:
        self._link.write(self._prefix + key, value, self._limits.lifetime)


class SharedStore(Store):
    def __init__(self, link: RedisLink) -> None:
        super().__init__()
        self.link = link
        self._peers: dict[str, float] = {}  # when each was last listed

    @property
    def state(self) -> str:
        return "redis" if self.link.up else "redis-down"

    def cache(self, name: str, limits: CacheLimits) -> ExpiringCache:
        return SharedCache(self.link, name, limits)

    def table(self, name: str) -> SharedTable:
        return SharedTable(self.link, name, _SHORT_TIMEOUT)

    async def over_rate(self, key: str, per_minute: int) -> int:
        own = await super().over_rate(key, per_minute)
        shared = await self.link.call(
            lambda redis: redis.eval(_OVER_RATE, 1, f"tutti:rate:1:{key}", per_minute),
            _SHORT_TIMEOUT,
        )
        return own if shared is None else int(shared)

    async def announce(self, address: str) -> list[str]:
        members = await self.link.call(
            lambda redis: redis.eval(_ANNOUNCE, 1, _MEMBERS, address), TIMEOUT_SECONDS
        )
        now = time.monotonic()
        # Peers are forgotten slowly, and not at all while Redis is down: a Redis that has just
        # restarted lists only those that have announced themselves again.
        listed = self._peers if members is None else [member.decode() for member in members]
        known = self._peers | dict.fromkeys(listed, now)
        self._peers = {peer: seen for peer, seen in known.items() if now - seen < _MEMBER_SECONDS}
        return sorted(self._peers.keys() - {address})

    async def withdraw(self, address: str) -> None:
        await self.link.call(lambda redis: redis.zrem(_MEMBERS, address), _SHORT_TIMEOUT)
