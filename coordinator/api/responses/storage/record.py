"""A stored response: zlib-compressed JSON, the same in SQLite and in Redis.

A record holds its whole conversation, so it outlives the responses that it follows.
"""

import zlib

import msgspec
from msgspec import Struct

from coordinator.api.responses.items import Item, OutputItem
from coordinator.browser.results import PageRef, Visit
from coordinator.errors import ApiError

FORMAT = 1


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
    input: list[Item]
    lookups: dict[str, WebResult]  # by the id of their web_search_call

    def items(self) -> list[Item]:
        return [*self.input, *msgspec.json.decode(self.response, type=_Answered).output]


class _Answered(Struct):
    output: list[OutputItem]


class _Versioned(Struct):
    format: int


def pack(record: Record) -> bytes:
    return zlib.compress(msgspec.json.encode(record), level=1)


def unpack(data: bytes) -> Record:
    try:
        text = zlib.decompress(data)
        if (version := msgspec.json.decode(text, type=_Versioned).format) == FORMAT:
            return msgspec.json.decode(text, type=Record)
        problem = f"is in format {version}, and this Tutti reads {FORMAT}. Upgrade the coordinator"
    except (zlib.error, msgspec.DecodeError):
        problem = "is damaged. Delete it, and send the conversation as `input`"
    raise ApiError(409, f"The stored response {problem}.", code="response_unreadable")
