"""Keys that an admin adds while the cluster runs.

Each coordinator keeps all of them in `keys.json`, and Redis only carries them between coordinators.
Two lists merge key by key, in any order, to the same result. A revoked key stays in the list, so
that no older copy can bring it back.
"""

import asyncio
import json
import logging
import secrets
import time
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from filelock import FileLock
from msgspec.structs import replace

from coordinator.errors import ApiError, StartupError
from coordinator.security.caller import Caller
from coordinator.security.keys import Key, digest_of
from coordinator.store import Store
from coordinator.store.files import write_atomically

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FILE_NAME = "keys.json"
PREFIX = "tutti-key-"
_MAX_NAME = 64
_LOCK_SECONDS = 5
# In Redis, each field is a whole key. This one changes with every write, and is cheap to watch.
_REVISION = b"revision"

PerMinute = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]
ReasoningField = Literal["reasoning_content", "reasoning"]


class NamedKey(msgspec.Struct, frozen=True):
    id: str  # owns the stored responses, so it outlasts a replacement and is never used again
    name: str
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]  # enough for a random key
    created: float
    issued: float  # when it was last replaced
    edited: float = 0.0
    revoked: float = 0.0
    per_minute: PerMinute | None = None
    models: tuple[str, ...] = ()
    reasoning_field: ReasoningField | None = None

    @property
    def key(self) -> Key:
        caller = Caller(self.id, False, self.name, self.models, self.reasoning_field)
        return Key(bytes.fromhex(self.sha256), caller, self.per_minute)


class _File(msgspec.Struct):
    version: int
    keys: list[NamedKey]


def same_name(one: str, other: str) -> bool:
    return _normalized(one).casefold() == _normalized(other).casefold()


class NamedKeys:
    """Changes raise ApiError, and hold once they are on disk."""

    def __init__(self, home: Path, store: Store) -> None:
        self._path = home / FILE_NAME
        self._table = store.table(f"keys:{FORMAT_VERSION}")
        self._revision: bytes | None = None  # at which Redis held just what we hold
        self._changing = asyncio.Lock()
        self._adopt(_read(self._path))

    @property
    def active(self) -> list[NamedKey]:
        """Oldest first."""
        return [each for each in self.all.values() if not each.revoked]

    def find(self, name: str) -> list[NamedKey]:
        """One key, unless coordinators that were cut off from each other both added the name."""
        if found := [each for each in self.active if same_name(each.name, name)]:
            return found
        message = f"No key is named {name!r:.80}. `runner keys list` shows the names."
        raise ApiError(404, message, field="name", code="key_not_found")

    def label(self, key_id: str, name: str) -> str:
        """A key's name, marked if it was revoked and a later key has taken that name."""
        key = self.all.get(key_id)
        if key and key.revoked and self._latest[key.name.casefold()] != key_id:
            return f"{name} (revoked {time.strftime('%F %T', time.gmtime(key.revoked))})"
        return name

    async def add(self, name: str, **limits: Any) -> tuple[NamedKey, str]:
        name, (secret, sha256), now = _checked_name(name), _new_secret(), time.time()

        def added() -> list[NamedKey]:
            if any(same_name(each.name, name) for each in self.active):
                message = (
                    f"A key is already named {name!r}. Choose another name, or give it a new "
                    "secret with `runner keys replace`."
                )
                raise ApiError(409, message, field="name", code="key_exists")
            return [NamedKey(secrets.token_hex(12), name, sha256, now, now, **limits)]

        return await self._change(added), secret

    async def replace(self, name: str) -> tuple[NamedKey, str]:
        secret, sha256 = _new_secret()

        def replaced() -> list[NamedKey]:
            *twins, key = self.find(name)
            return [*map(_revoked, twins), replace(key, sha256=sha256, issued=_after(key.issued))]

        return await self._change(replaced), secret

    async def edit(self, name: str, **limits: Any) -> NamedKey:
        return await self._change(
            lambda: [replace(key, edited=_after(key.edited), **limits) for key in self.find(name)]
        )

    async def revoke(self, name: str) -> NamedKey:
        return await self._change(lambda: [_revoked(key) for key in self.find(name)])

    async def sync(self) -> bool:
        """Exchange changes with Redis. Returns False if it is down."""
        if self._table is None:
            return True
        revision = await self._table.get([_REVISION], quickly=True)
        if revision is None:
            return False
        async with self._changing:
            if revision[0] == self._revision:
                return True
            if (fields := await self._table.fields()) is None:
                return False
            theirs = set(fields) - {_REVISION}
            await self._receive(theirs)
            ours = set(map(msgspec.json.encode, self.all.values()))
            if ours == theirs:
                self._revision = revision[0]
                return True
            # Only versions that were read and lost the merge are removed, so writers may race.
            values = dict.fromkeys(ours - theirs, b"") | {_REVISION: secrets.token_bytes(8)}
            return await self._table.update(values, remove=theirs - ours)

    async def _receive(self, fields: Iterable[bytes]) -> None:
        received = []
        for field in fields:
            with suppress(ValueError):
                received.append(msgspec.json.decode(field, type=NamedKey))
        before = self.all
        self._adopt([*before.values(), *received])  # first, since a full disk must not delay this
        if self.all != before:
            with suppress(ApiError):  # which has been logged
                await self._save([])

    async def _change(self, changed: Callable[[], list[NamedKey]]) -> NamedKey:
        async with self._changing:
            keys = changed()
            await self._save(keys)
        return keys[-1]

    async def _save(self, changed: list[NamedKey]) -> None:
        try:
            self._adopt(await asyncio.to_thread(_write, self._path, [*self.all.values(), *changed]))
        except (OSError, StartupError) as error:
            reason = getattr(error, "strerror", None) or str(error)
            log.error("cannot save the keys", extra={"fields": {"reason": reason}})
            message = (
                f"Nothing was changed: the coordinator cannot write {FILE_NAME} in its --home "
                f"({reason}). Free space there, or correct the permissions."
            )
            raise ApiError(503, message, code="store_unavailable") from None

    def _adopt(self, keys: Iterable[NamedKey]) -> None:
        self.all = _merged(keys)
        self.by_digest = {key.digest: key for key in (each.key for each in self.active)}
        self._latest = {each.name.casefold(): each.id for each in self.all.values()}
        self._revision = None


def _merged(keys: Iterable[NamedKey]) -> dict[str, NamedKey]:
    """By id, oldest first. A revocation wins over a replacement, and that over an edit."""
    order = sorted(keys, key=lambda k: (k.created, k.id, k.revoked, k.issued, k.edited, repr(k)))
    return {key.id: key for key in order}


def _read(path: Path) -> list[NamedKey]:
    try:
        fields = json.loads(path.read_bytes())
        if isinstance(fields, dict) and float(fields.get("version", 0)) > FORMAT_VERSION:
            raise StartupError(f"a newer Tutti wrote {path}: upgrade Tutti")
        return msgspec.convert(fields, _File, strict=False).keys
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}; choose another --home") from None
    except (ValueError, TypeError) as error:
        raise StartupError(
            f"{path} is damaged ({error}): restore it, or delete it and add the named keys again"
        ) from None


def _write(path: Path, keys: list[NamedKey]) -> list[NamedKey]:
    """Merges with the file, which another coordinator with the same home may have changed."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(path.with_name(f"{path.name}.lock"), _LOCK_SECONDS):
        stored = _File(FORMAT_VERSION, list(_merged([*_read(path), *keys]).values()))
        write_atomically(path, msgspec.json.format(msgspec.json.encode(stored)))
    return stored.keys


def _normalized(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _checked_name(name: str) -> str:
    name = _normalized(name)
    # Callers with no name of their own are shown in parentheses, as in `(admin)`.
    if not (0 < len(name) <= _MAX_NAME and name.isprintable()) or name.startswith("("):
        message = (
            f"A key's name is 1 to {_MAX_NAME} printable characters on one line, and does not "
            "start with `(`."
        )
        raise ApiError(400, message, field="name")
    return name


def _new_secret() -> tuple[str, str]:
    secret = PREFIX + secrets.token_urlsafe(24)
    return secret, digest_of(secret.encode()).hex()


def _revoked(key: NamedKey) -> NamedKey:
    return replace(key, revoked=time.time())


def _after(earlier: float) -> float:
    """Now, unless this clock is behind the one that made the earlier change."""
    return max(time.time(), earlier + 0.001)
