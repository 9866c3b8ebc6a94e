"""Requests and tokens by day, key and model.

Each run of a coordinator writes one file for each UTC day, and copies it to Redis. A file has one
writer and its counts only grow, so the larger of two copies is the newer, and none counts twice.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec
from cachetools import LRUCache

from coordinator.security.caller import Caller
from coordinator.store import Store
from coordinator.store.files import write_atomically

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.1  # between writes, and so what a crash can cost
_CHECK_SECONDS = 1.0  # between looks at whether Redis has lost our files
_FILES_AT_ONCE = 32  # to or from Redis, so that no call holds up the others


class UsageRow(msgspec.Struct):
    day: str
    key_id: str
    key: str
    model: str
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


class _File(msgspec.Struct):
    version: Literal[1]
    rows: list[UsageRow]


class UsageLog:
    def __init__(self, home: Path, store: Store) -> None:
        self._folder = home / "usage"
        self._table = store.table("usage:1")
        self._run = secrets.token_hex(6)
        self._rows: dict[str, dict[tuple[str, str, str], UsageRow]] = {}  # this run's, by file name
        self._unsaved: set[str] = set()
        self._failing = False
        self._counted: LRUCache[str, bool] = LRUCache(4096)  # HTTP requests, by trace id
        self._writes = 0  # to Redis, which has all of our files if it has this number
        self._wake = asyncio.Event()
        self._flushing = asyncio.Lock()

    def count(
        self, caller: Caller, model: str, trace_id: str, prompt: int, cached: int, completion: int
    ) -> None:
        """The choices and rounds of one HTTP request are one request."""
        day = time.strftime("%F", time.gmtime())
        name = f"{day}.{self._run}.json"
        rows = self._rows.setdefault(name, {})
        key = caller.id, caller.name, model  # the admin keeps the id of a keyless server's callers
        row = rows.setdefault(key, UsageRow(day, *key))
        row.requests += trace_id not in self._counted
        self._counted[trace_id] = True
        row.prompt_tokens += prompt
        row.cached_tokens += cached
        row.completion_tokens += completion
        self._unsaved.add(name)
        self._wake.set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._keep_flushing())
        try:
            yield
        finally:
            async with self._flushing:  # or an older write could end after the last one
                task.cancel()
            await self._flush()

    async def read(self, since: str, until: str) -> tuple[list[UsageRow], list[str]]:
        """All coordinators' rows from one day to another, and warnings of what is missing."""
        await self._flush()
        warnings = []
        shared = await self._shared(since, until)
        if shared is None:
            warnings.append("Redis is down, so other coordinators' usage is missing.")
        if self._failing:
            warnings.append("The coordinator cannot save usage, and a restart will lose it.")
        unsaved = self._encoded(name for name in self._unsaved if _within(name, since, until))

        def gather() -> list[UsageRow]:
            names = [name for name in self._stored() if _within(name, since, until)]
            rows, damaged = _newest([self._load(names), shared or {}, unsaved])
            warnings.extend(f"usage/{name} cannot be read, and is left out." for name in damaged)
            return rows

        return await asyncio.to_thread(gather), warnings

    async def _shared(self, since: str, until: str) -> dict[str, bytes] | None:
        files: dict[str, bytes] = {}
        if self._table is None:
            return files
        if (fields := await self._table.fields()) is None:
            return None
        names = map(bytes.decode, fields)
        wanted = [name for name in names if name.endswith(".json") and _within(name, since, until)]
        for batch in _batches(wanted):
            if (values := await self._table.get([name.encode() for name in batch])) is None:
                return None
            files.update(zip(batch, values, strict=True))
        return files

    async def _keep_flushing(self) -> None:
        while True:
            self._wake.clear()
            await self._flush()
            await asyncio.sleep(_PAUSE_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _CHECK_SECONDS)

    async def _flush(self) -> None:
        async with self._flushing:
            changed, self._unsaved = self._encoded(self._unsaved), set()
            if changed:
                await self._save(changed)
            await self._publish(changed)
            # The two latest days stay, in case the clock is set back over midnight.
            for name in set(sorted(self._rows)[:-2]) - self._unsaved:
                del self._rows[name]

    async def _save(self, files: Mapping[str, bytes]) -> None:
        try:
            for name, content in files.items():
                await asyncio.to_thread(write_atomically, self._folder / name, content)
            self._failing = False
        except OSError as error:
            if not self._failing:
                fields = {"folder": str(self._folder), "reason": error.strerror}
                log.error("cannot save usage", extra={"fields": fields})
            self._failing = True
            self._unsaved.update(files)

    async def _publish(self, changed: Mapping[str, bytes]) -> None:
        if self._table is None:
            return
        marker, expected = self._run.encode(), b"%d" % self._writes
        found = await self._table.get([marker])
        if found == [expected] and not changed:
            return
        self._writes += 1
        if found is None:
            return
        if found != [expected]:  # this run is new, or Redis has missed or lost something
            for names in _batches(await asyncio.to_thread(self._stored)):
                files = await asyncio.to_thread(self._load, names)
                if not await self._table.update(_fields(files)):
                    return
        await self._table.update(_fields(changed) | {marker: b"%d" % self._writes})

    def _encoded(self, names: Iterable[str]) -> dict[str, bytes]:
        return {n: msgspec.json.encode(_File(1, list(self._rows[n].values()))) for n in names}

    def _stored(self) -> list[str]:
        return [path.name for path in self._folder.glob("*.json")]

    def _load(self, names: Iterable[str]) -> dict[str, bytes]:
        files = dict.fromkeys(names, b"")
        for name in files:
            with suppress(OSError):
                files[name] = (self._folder / name).read_bytes()
        return files


def _within(name: str, since: str, until: str) -> bool:
    return since <= name.partition(".")[0] <= until


def _batches(names: list[str]) -> list[list[str]]:
    return [names[at : at + _FILES_AT_ONCE] for at in range(0, len(names), _FILES_AT_ONCE)]


def _fields(files: Mapping[str, bytes]) -> dict[bytes, bytes]:
    return {name.encode(): content for name, content in files.items()}


def _newest(sources: Iterable[Mapping[str, bytes]]) -> tuple[list[UsageRow], list[str]]:
    """The rows of each file's newest copy, and the files of which no copy can be read."""
    copies: dict[str, list[list[UsageRow]]] = {}
    for files in sources:
        for name, content in files.items():
            readable = copies.setdefault(name, [])
            with suppress(ValueError):
                readable.append(msgspec.json.decode(content, type=_File).rows)
    newest = (max(each, key=_size, default=[]) for each in copies.values())
    return [row for rows in newest for row in rows], [n for n, each in copies.items() if not each]


def _size(rows: list[UsageRow]) -> int:
    return sum(row.requests + row.prompt_tokens + row.completion_tokens for row in rows)
