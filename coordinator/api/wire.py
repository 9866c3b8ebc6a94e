"""Bytes on the wire."""

import secrets
from collections.abc import Mapping
from datetime import UTC, datetime

import msgspec
from starlette.responses import Response

SSE = "text/event-stream"
NDJSON = "application/x-ndjson"

# JSON that is only passed on, such as a schema, stays text below its top level. Building it would
# hold up the event loop.
RawObject = dict[str, msgspec.Raw]
RawValue = RawObject | list[msgspec.Raw] | str | bool | int | float | None

encode = msgspec.json.Encoder().encode


def json_text(value: object) -> str:
    return encode(value).decode()


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(value), status, headers, "application/json")


def sse_data(value: object) -> bytes:
    return b"data: %b\n\n" % one_line(value)


def sse_event(name: str, value: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), one_line(value))


def one_line(value: object) -> bytes:
    """JSON that stays on one line for readers that, like httpx, split at Unicode's line ends."""
    data = encode(value)
    if data.isascii():
        return data
    return (
        data.replace(b"\xc2\x85", rb"\u0085")
        .replace(b"\xe2\x80\xa8", rb"\u2028")
        .replace(b"\xe2\x80\xa9", rb"\u2029")
    )


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def timestamp(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds, UTC).isoformat().replace("+00:00", "Z")
