"""Reasoning, kept by call id for the many clients that do not send it back."""

import hashlib
import re
import secrets
from itertools import groupby

from coordinator.security.caller import Caller
from coordinator.store import CacheLimits, Store
from tutti_proto.generation_pb2 import ROLE_ASSISTANT, Message, Request

_LIMITS = CacheLimits(max_bytes=16 << 20, lifetime=24 * 3600, timeout=1.0)
_CALL_ID = re.compile(r"call_[0-9a-f]{24}")
_MAX_CALLS = 1024  # looked up for one request, the latest


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


class ReasoningCache:
    def __init__(self, store: Store) -> None:
        self._cache = store.cache("reasoning:1", _LIMITS)
        self.when_shared = self._cache.when_shared

    def remember(self, caller: Caller, model: str, call_id: str, reasoning: bytes) -> None:
        """`reasoning` is what came after the reply's previous call, so none is stored twice."""
        if reasoning:
            self._cache.put(_key(caller, model, call_id), reasoning)

    async def restore(self, wanted: dict[str, Message], caller: Caller, model: str) -> None:
        ids = list(wanted)[-_MAX_CALLS:]
        found = await self._cache.get([_key(caller, model, each) for each in ids])
        pairs = zip(ids, found, strict=True)
        for _, group in groupby(pairs, lambda pair: id(wanted[pair[0]])):
            call_ids, parts = zip(*group, strict=True)
            if reasoning := b"".join(filter(None, parts)):
                wanted[call_ids[0]].reasoning += reasoning.decode(errors="replace")


def without_reasoning(request: Request) -> dict[str, Message]:
    """The messages to restore, by the ids of their calls, so a repeated id is restored once."""
    wanted: dict[str, Message] = {}
    reasoned = False  # in this run of assistant messages, which may be one reply in parts
    for message in request.chat.messages:
        reasoned = message.role == ROLE_ASSISTANT and (reasoned or bool(message.reasoning))
        if not reasoned:
            wanted |= {c.id: message for c in message.calls if _CALL_ID.fullmatch(c.id)}
    return wanted


def _key(caller: Caller, model: str, call_id: str) -> str:
    return hashlib.blake2b(f"{caller.id}\0{model}\0{call_id}".encode(), digest_size=16).hexdigest()
