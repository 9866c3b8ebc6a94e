"""A stored response: zlib-compressed JSON, the same in SQLite and in Redis.

A record holds its whole conversation, so it outlives the responses that it follows.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec import Struct

from coordinator.api.responses.items import InputFile, InputImage, Item, OutputItem
from coordinator.api.wire import encode
from coordinator.browser.results import PageRef, Visit
from coordinator.errors import ApiError

# Format 2 adds images and files. A record without any is written as 1, for older coordinators.
FORMAT = 2
_ITEM: msgspec.json.Decoder[Item] = msgspec.json.Decoder(Item)


class WebResult(Struct, omit_defaults=True):
    """A hosted tool's call and result, as the model saw them."""

    name: str
    arguments: str
    result: str
    sources: tuple[PageRef, ...] = ()
    visit: Visit | None = None


class Record(Struct):
    format: int
    stored_at: float
    response: msgspec.Raw  # as the client got it
    # Items are encoded and decoded one by one, so that a thread can yield the GIL between them.
    input: list[msgspec.Raw]
    lookups: dict[str, WebResult]  # by the id of their web_search_call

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
    stored_at: float, response: object, given: list[Item], seen: dict[str, WebResult]
) -> bytes:
    items = [msgspec.Raw(encode(item)) for item in given]
    record = Record(
        max(map(_format_of, given), default=1),
        stored_at,
        msgspec.Raw(encode(response)),
        items,
        seen,
    )
    return zlib.compress(encode(record), level=1)


def _format_of(item: Item) -> int:
    parts = getattr(item, "content", None) or getattr(item, "output", None)
    attached = isinstance(parts, list) and any(isinstance(p, InputImage | InputFile) for p in parts)
    return FORMAT if attached else 1


def unpack(data: bytes) -> Record:
    with _decoding():
        text = zlib.decompress(data)
        if (version := msgspec.json.decode(text, type=_Versioned).format) in (1, FORMAT):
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
