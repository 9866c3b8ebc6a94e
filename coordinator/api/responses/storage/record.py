"""A stored response: zlib-compressed JSON, the same in SQLite and in Redis.

A record holds its whole conversation, so it outlives the responses that it follows.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec import Struct

from coordinator.api.responses.items import CompactionItem, InputFile, InputImage, Item, OutputItem
from coordinator.api.responses.response import ResponseObject
from coordinator.api.wire import encode
from coordinator.browser.results import PageRef, Visit
from coordinator.errors import ApiError

# Format 2 adds images and files, and 3 compaction items and responses that have not ended.
# A record is written in the lowest format that holds it, for older coordinators.
FORMAT = 3
_ITEM: msgspec.json.Decoder[Item] = msgspec.json.Decoder(Item)


class WebResult(Struct, omit_defaults=True):
    """A hosted tool's call and result, as the model saw them."""

    name: str
    arguments: str
    result: str
    sources: tuple[PageRef, ...] = ()
    visit: Visit | None = None


class Record(Struct, omit_defaults=True):
    format: int
    stored_at: float
    response: msgspec.Raw  # as the client got it
    # Items are encoded and decoded one by one, so that a thread can yield the GIL between them.
    input: list[msgspec.Raw]
    lookups: dict[str, WebResult]  # by the id of their web_search_call
    running: bool = False  # it is a background response as it began
    events: int = 0  # how many a streamed background response has sent

    @property
    def size(self) -> int:
        found = sum(len(lookup.result) for lookup in self.lookups.values())
        return len(self.response) + sum(map(len, self.input)) + found

    def input_items(self) -> list[Item]:
        with _decoding():
            return [_ITEM.decode(item) for item in self.input]

    def items(self) -> list[Item]:
        with _decoding():
            return [*self.input_items(), *msgspec.json.decode(self.response, type=_Answered).output]


class _Answered(Struct):
    output: list[OutputItem]


class _Versioned(Struct):
    format: int


def pack(
    stored_at: float,
    response: ResponseObject,
    given: list[Item],
    seen: dict[str, WebResult],
    events: int = 0,
) -> bytes:
    running = response.status == "queued"
    version = 3 if running else max(map(_format_of, [*given, *response.output]), default=1)
    items = [msgspec.Raw(encode(item)) for item in given]
    record = Record(version, stored_at, msgspec.Raw(encode(response)), items, seen, running, events)
    return zlib.compress(encode(record), level=1)


def _format_of(item: Item) -> int:
    if isinstance(item, CompactionItem):
        return 3
    parts = getattr(item, "content", None) or getattr(item, "output", None)
    attached = isinstance(parts, list) and any(isinstance(p, InputImage | InputFile) for p in parts)
    return 2 if attached else 1


def unpack(data: bytes) -> Record:
    with _decoding():
        text = zlib.decompress(data)
        if (version := msgspec.json.decode(text, type=_Versioned).format) in range(1, FORMAT + 1):
            return msgspec.json.decode(text, type=Record)
    raise _unreadable(
        f"is in format {version}, and this Tutti reads up to {FORMAT}. Upgrade the coordinator"
    )


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (zlib.error, msgspec.DecodeError):
        raise _unreadable("is damaged. Delete it, and send the conversation as `input`") from None


def _unreadable(problem: str) -> ApiError:
    return ApiError(409, f"The stored response {problem}.", code="response_unreadable")
