"""How the coordinator of a home last listened, so that `runner keys` prints what it accepts."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from coordinator.security.access import Access
from coordinator.store.files import write_atomically

_FILE_NAME = "last-start.json"


class LastStart(msgspec.Struct, frozen=True):
    version: Literal[1]
    pid: int
    host: str
    advertise: str | None
    grpc_port: int
    keyless: bool
    api_key_given: bool
    admin_key_given: bool


def record_start(access: Access, grpc_port: int) -> None:
    settings = access.settings
    start = LastStart(
        version=1,
        pid=os.getpid(),
        host=settings.host,
        advertise=settings.advertise,
        grpc_port=grpc_port,
        keyless=not access.secrets,
        api_key_given=bool(settings.api_keys),
        admin_key_given=bool(settings.admin_key),
    )
    with suppress(OSError):  # a coordinator can serve from a read-only home
        write_atomically(settings.home / _FILE_NAME, msgspec.json.encode(start))


def last_start(home: Path) -> LastStart | None:
    with suppress(OSError, ValueError):
        return msgspec.json.decode((home / _FILE_NAME).read_bytes(), type=LastStart)
    return None
