"""API keys, and the callers that they stand for."""

import hashlib
import hmac
import re
from collections.abc import Iterable
from dataclasses import dataclass

from coordinator.errors import ApiError, StartupError
from coordinator.security.caller import Caller

_SPELLING = re.compile(r"([!-~]+?)(?::(\d+))?")


@dataclass(frozen=True)
class Key:
    digest: bytes
    caller: Caller
    per_minute: int | None

    @classmethod
    def parse(cls, text: str, *, admin: bool) -> "Key":
        """Read `KEY`, or `KEY:N` for at most N requests a minute."""
        match = _SPELLING.fullmatch(text)
        if not match or (match[2] and not int(match[2])):
            raise StartupError(
                "a key is printable ASCII without spaces, and may end in :N, a limit of at least "
                "1 request a minute: correct --api-key or --admin-key"
            )
        digest = hashlib.sha256(match[1].encode()).digest()
        caller = Caller(hashlib.sha256(digest).hexdigest()[:24], admin)
        return cls(digest, caller, int(match[2]) if match[2] else None)


class KeyRing:
    def __init__(self, api_keys: Iterable[str], admin_key: str) -> None:
        self._keys = [Key.parse(text, admin=False) for text in api_keys]
        self._keys.append(Key.parse(admin_key, admin=True))

    def identify(self, presented: Iterable[bytes]) -> Key:
        """Digests are compared, all of them, so timing shows neither a key nor its length."""
        digests = [hashlib.sha256(text).digest() for text in presented if text]
        matches = [k for k in self._keys for d in digests if hmac.compare_digest(k.digest, d)]
        if matches:
            return matches[-1]
        raise ApiError(
            401,
            f"{'The API key is wrong' if digests else 'An API key is needed'}. Send it as "
            "`Authorization: Bearer KEY` or `x-api-key: KEY`; `runner keys` on the coordinator's "
            "machine prints it.",
            code="invalid_api_key",
        )
