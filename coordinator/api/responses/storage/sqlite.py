"""Records in a SQLite file, which only a thread of its own touches."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from coordinator.errors import ApiError

T = TypeVar("T")

log = logging.getLogger(__name__)

_LAYOUT = 1
_LOCK_SECONDS = 30  # another process may hold the file, such as a backup
_SWEEP_ROWS = 200  # at a time, so that requests get a turn in between
# A commit is in the log before it returns, which a kill cannot undo, and waits for no disk.
_SETUP = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS responses (
    key TEXT PRIMARY KEY, stored_at REAL NOT NULL, record BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS responses_by_age ON responses (stored_at);
PRAGMA user_version = {_LAYOUT};
"""


class SqliteBackend:
    """The file is made by the first `put`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "responses")
        self._connection: sqlite3.Connection | None = None

    async def put(self, key: str, stored_at: float, record: bytes) -> None:
        row = (key, stored_at, record)
        await self._run(lambda db: db.execute("REPLACE INTO responses VALUES (?, ?, ?)", row), True)

    async def get(self, key: str) -> bytes | None:
        query = "SELECT record FROM responses WHERE key = ?"
        rows = await self._run(lambda db: db.execute(query, [key]).fetchall())
        return rows[0][0] if rows else None

    async def delete(self, key: str, since: float) -> bool:
        return await self._erase("key = ? AND stored_at >= ?", key, since)

    async def sweep(self, before: float) -> None:
        oldest = f"rowid IN (SELECT rowid FROM responses WHERE stored_at < ? LIMIT {_SWEEP_ROWS})"
        while await self._erase(oldest, before):
            pass

    async def _erase(self, condition: str, *values: object) -> bool:
        def erase(db: sqlite3.Connection) -> int:
            if count := db.execute(f"DELETE FROM responses WHERE {condition}", values).rowcount:
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()  # the log has copies
            return count

        return bool(await self._run(erase))

    async def _run(self, work: Callable[[sqlite3.Connection], T], create: bool = False) -> T | None:
        def connected() -> T | None:
            if not self._path.exists():
                self._close()  # it may have been deleted from under us
                if not create:
                    return None
            self._connection = self._connection or _connect(self._path)
            return work(self._connection)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, connected)
        except (sqlite3.Error, OSError) as error:
            reason = getattr(error, "strerror", None) or str(error)
            fields = {"file": str(self._path), "reason": reason}
            log.error("cannot use the stored responses", extra={"fields": fields})
            message = (
                f"The coordinator cannot use {self._path.name} in its --home ({reason}). Its "
                "operator must free space, correct the permissions or move the file away."
            )
            raise ApiError(503, message, code="store_unavailable") from None

    def _close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def _connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)  # SQLite gives its log the same mode
    connection = sqlite3.connect(path, _LOCK_SECONDS, isolation_level=None)
    try:
        if (layout := connection.execute("PRAGMA user_version").fetchone()[0]) > _LAYOUT:
            raise sqlite3.DatabaseError(f"a newer Tutti wrote it, in format {layout}")
        connection.executescript(_SETUP)
    except sqlite3.Error:
        connection.close()
        raise
    return connection
