"""An API key as the coordinator holds it: a hash, and the caller that it stands for."""

import hashlib
import re
from dataclasses import dataclass

from coordinator.errors import StartupError
from coordinator.security.caller import Caller

_SPELLING = re.compile(r"([!-~]+?)(?::(\d+))?")


def digest_of(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


@dataclass(frozen=True)
class Key:
    digest: bytes
    caller: Caller
    per_minute: int | None

    @classmethod
    def parse(cls, text: str, *, admin: bool = False, name: str = "") -> "Key":
        """Read `KEY`, or `KEY:N` for at most N requests a minute."""
        match = _SPELLING.fullmatch(text)
        if not match or (match[2] and not int(match[2])):
            raise StartupError(
                "a key is printable ASCII without spaces, and may end in :N, a limit of at least "
                "1 request a minute: correct --api-key or --admin-key"
            )
        digest = digest_of(match[1].encode())
        caller_id = digest_of(digest).hex()[:24]
        caller = Caller(caller_id, admin, name or f"(key {caller_id[:8]})")
        return cls(digest, caller, int(match[2]) if match[2] else None)
