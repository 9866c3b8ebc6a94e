"""Prefix affinity: which nodes have lately computed a prompt's prefixes, by hashes of its text."""

import hashlib
from array import array
from dataclasses import dataclass, field
from itertools import pairwise

from coordinator.store import CacheLimits, Store
from tutti_proto.generation_pb2 import ROLE_ASSISTANT, Image, Request

_LIMITS = CacheLimits(max_bytes=6 << 20, lifetime=3600, timeout=0.05)
_BYTES_PER_TOKEN = 4
_IMAGE_TOKENS, _LOW_DETAIL_TOKENS = 1024, 256  # typical; it depends on the model
_FIRST_MARK = 1024
_TURNS = 2  # one back for a follow-up, two for an edited or retried one
_HOLDERS = 8

Marks = list[tuple[str, int, bool]]  # each prefix's hash, its tokens, and whether it ends a turn


@dataclass(slots=True)
class Prefixes:
    """One request's prompt, and where its prefixes are cached."""

    tokens: int = 0  # estimated, as only a worker has the tokenizer
    holders: dict[str, list[str]] = field(default_factory=dict)  # nodes by hash, latest first
    cached: dict[str, int] = field(default_factory=dict)  # tokens by node
    last_turn_node: str = ""

    def uncached_on(self, node: str) -> int:
        return max(self.tokens - self.cached.get(node, 0), 0)


class Affinity:
    def __init__(self, store: Store) -> None:
        self._cache = store.cache("affinity:1", _LIMITS)

    async def locate(self, marks: Marks) -> Prefixes:
        prefixes = Prefixes(tokens=marks[-1][1])
        found = await self._cache.get([key for key, _, _ in marks])
        for (key, tokens, ends_turn), value in zip(marks, found, strict=True):
            nodes = value.decode(errors="replace").split("\n") if value else []
            prefixes.holders[key] = nodes
            prefixes.cached |= dict.fromkeys(nodes, tokens)
            if nodes and ends_turn:
                prefixes.last_turn_node = nodes[0]
        return prefixes

    def record(self, prefixes: Prefixes, *latest: str) -> None:
        for key, nodes in prefixes.holders.items():
            holders = prefixes.holders[key] = [*dict.fromkeys([*latest, *nodes])][:_HOLDERS]
            self._cache.put(key, "\n".join(holders).encode())


def marks_of(request: Request) -> Marks:
    """The prefixes worth tracking, shortest first. As in the workers' caches, salts share none."""
    text, turns = _flatten(request)
    # Marks at doubling lengths catch a shared system prompt or document, wherever it ends.
    doublings = (_FIRST_MARK << n for n in range((len(text) // _FIRST_MARK).bit_length()))
    ends = sorted({*doublings, *turns, len(text)})
    digest = hashlib.sha256(f"{request.cache_salt}\0{request.model}\0".encode())
    marks = []
    for start, end in pairwise([0, *ends]):
        digest.update(memoryview(text)[start:end])
        marks.append((digest.hexdigest()[:24], end // _BYTES_PER_TOKEN, end in turns))
    return marks


def _flatten(request: Request) -> tuple[bytes, list[int]]:
    """The prompt's text, and where the conversation's last requests ended in it.

    Reasoning is left out: clients drop it, and templates drop it from finished turns.
    """
    if request.HasField("raw"):
        raw = request.raw
        files = (file.text.encode() for file in raw.infill.files)
        runs = (array("I", run.tokens).tobytes() or run.text.encode() for run in raw.parts or [raw])
        return b"".join([*files, *runs, raw.infill.suffix.encode()]), []
    parts = [array("I", request.chat.context).tobytes()]
    parts += [tool.SerializeToString() for tool in request.tools]
    length = sum(map(len, parts))
    turns = []
    for message in request.chat.messages:
        if message.role == ROLE_ASSISTANT:
            turns.append(length)
        calls = "".join(call.name + call.arguments for call in message.calls)
        images = b"".join(map(_placeholder, message.images))
        parts.append(images + f"{message.role}{message.content}{calls}\0".encode())
        length += len(parts[-1])
    return b"".join(parts), [turn for turn in turns[-_TURNS:] if turn]


def _placeholder(image: Image) -> bytes:
    """Its hash, at the length of a text of as many tokens."""
    tokens = _LOW_DETAIL_TOKENS if image.low_detail else _IMAGE_TOKENS
    return hashlib.sha256(image.data).digest().ljust(tokens * _BYTES_PER_TOKEN)
