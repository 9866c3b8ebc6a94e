"""The store of one coordinator, which is also what several fall back to without Redis."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from coordinator.store.table import SharedTable

_ENTRY_OVERHEAD = 280  # bytes that Python spends on an entry, beside its key and value


@dataclass(frozen=True)
class CacheLimits:
    max_bytes: int
    lifetime: float  # seconds from an entry's last write
    timeout: float  # seconds that a read may wait for Redis


class ExpiringCache:
    """Keys and values that expire. When it is full, the oldest writes are evicted."""

    def __init__(self, limits: CacheLimits) -> None:
        self._limits = limits
        self._entries: OrderedDict[str, tuple[bytes, float]] = OrderedDict()
        self._bytes = 0

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        now = time.monotonic()
        entries = [self._entries.get(key) for key in keys]
        return [entry[0] if entry and entry[1] > now else None for entry in entries]

    def put(self, key: str, value: bytes) -> None:
        """Never waits: a value reaches other coordinators a moment later."""
        if _size(key, value) > self._limits.max_bytes:
            return
        now = time.monotonic()
        if key in self._entries:
            self._remove(key)
        self._entries[key] = (value, now + self._limits.lifetime)
        self._bytes += _size(key, value)
        self._written(key, value)
        while self._entries:
            oldest = next(iter(self._entries))
            if self._entries[oldest][1] <= now:
                self._remove(oldest)
            elif self._bytes > self._limits.max_bytes:
                self._remove(oldest)
                self._written(oldest, None)
            else:
                break

    def when_shared(self, callback: Callable[[], None]) -> None:
        """Call back once other coordinators can read what has been put, if they ever will."""
        callback()

    def _remove(self, key: str) -> None:
        self._bytes -= _size(key, self._entries.pop(key)[0])

    def _written(self, key: str, value: bytes | None) -> None:
        """A key was set, or with None, evicted."""


def _size(key: str, value: bytes) -> int:
    return len(key) + len(value) + _ENTRY_OVERHEAD


class Store:
    def __init__(self) -> None:
        self._refilled_at: dict[str, float] = {}

    @property
    def state(self) -> str:
        """`embedded`, `redis` or `redis-down`."""
        return "embedded"

    def cache(self, name: str, limits: CacheLimits) -> ExpiringCache:
        """A key space with its own limits. `name` ends in the version of its values' format."""
        return ExpiringCache(limits)

    def table(self, name: str) -> "SharedTable | None":
        """None with no one to share with. `name` ends in the version of its format."""
        return None

    async def over_rate(self, key: str, per_minute: int) -> int:
        """Count a request. Return 0 if it is allowed, or else the seconds until one will be.

        A token bucket that holds `per_minute`, kept as the time at which it is full again.
        """
        now = time.monotonic()
        debt = max(self._refilled_at.get(key, now) - now, 0) + 60 / per_minute
        if debt > 60.000001:
            return math.ceil(debt - 60)
        self._refilled_at[key] = now + debt
        return 0

    async def announce(self, address: str) -> list[str]:
        """Say that a coordinator lives at `address`, and return the addresses of the others."""
        return []

    async def withdraw(self, address: str) -> None:
        """Say that the coordinator at `address` is stopping."""
