"""Reads a request's JSON body, whatever its content type claims."""

import json
import re
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from coordinator.api.limits import MAX_BODY_BYTES, MAX_NESTING
from coordinator.api.validation import validate
from coordinator.errors import ApiError

T = TypeVar("T")

# Escaped backslashes and whole pairs are matched only to step over them.
_SURROGATE = re.compile(
    r"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2}|[\ud800-\udfff])",
    re.IGNORECASE,
)


async def read_json(request: Request, kind: type[T]) -> T:
    """The body as a `kind`. Raises ApiError, naming the field, for any other body."""
    encoding = request.headers.get("content-encoding", "identity")
    if encoding.lower() != "identity":
        raise ApiError(415, f"Content-Encoding {encoding!r} is not supported. Send plain JSON.")
    return validate(parse_json(await _read(request)), kind)


def parse_json(data: bytes) -> Any:
    try:
        try:
            value = msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError):
            value = msgspec.json.decode(_repaired(data))
    except RecursionError:
        raise _too_deep() from None
    except UnicodeError:
        raise ApiError(400, "The request body is not valid UTF-8. Encode it as UTF-8.") from None
    except msgspec.DecodeError as error:
        reason = str(error).removeprefix("JSON is malformed: ") if data else "it is empty"
        raise ApiError(400, f"The request body is not valid JSON: {reason}.") from None
    if _nested_too_deeply(value):
        raise _too_deep()
    return value


async def _read(request: Request) -> bytes:
    too_large = ApiError(
        413,
        f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less.",
        code="request_too_large",
    )
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > MAX_BODY_BYTES:
        raise too_large
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > MAX_BODY_BYTES:
                raise too_large
            chunks.append(chunk)
    except ClientDisconnect:
        raise ApiError(400, "The connection closed before the body was complete.") from None
    return b"".join(chunks)


def _repaired(data: bytes) -> str:
    """Windows tools write a BOM or UTF-16, and JavaScript cuts emoji in half."""
    text = data.decode(json.detect_encoding(data), "surrogatepass")
    return _SURROGATE.sub(lambda found: "\ufffd" if found[1] else found[0], text)


def _nested_too_deeply(value: Any) -> bool:
    level: Collection[Any] = [[value]]
    for _ in range(MAX_NESTING + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True


def _too_deep() -> ApiError:
    return ApiError(400, f"The request body is nested over {MAX_NESTING} levels deep. Flatten it.")
