"""Reads a request's JSON body, whatever its content type claims."""

from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from coordinator.api.limits import MAX_BODY_BYTES
from coordinator.api.parsing import parse_json
from coordinator.api.validation import validate
from coordinator.errors import ApiError

T = TypeVar("T")

# Most clients read no answer until they have sent all, and see only a reset if we close earlier.
_MAX_DISCARDED_BYTES = 8 * MAX_BODY_BYTES


async def read_json(request: Request, kind: type[T]) -> T:
    """The body as a `kind`. Raises ApiError, naming the field, for any other body."""
    data = await _read(request)
    encoding = request.headers.get("content-encoding", "identity")
    if encoding.lower() != "identity":
        raise ApiError(415, f"Content-Encoding {encoding!r:.60} is not supported. Send plain JSON.")
    return validate(parse_json(data), kind)


async def _read(request: Request) -> bytes:
    declared = request.headers.get("content-length", "")
    waits_to_send = request.headers.get("expect", "").lower() == "100-continue"
    worth_reading = MAX_BODY_BYTES if waits_to_send else _MAX_DISCARDED_BYTES
    if declared.isdecimal() and float(declared) > worth_reading:
        raise _too_large()
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size <= MAX_BODY_BYTES:
                chunks.append(chunk)
            elif size > _MAX_DISCARDED_BYTES:
                break
    except ClientDisconnect:
        raise ApiError(400, "The connection closed before the body was complete.") from None
    if size > MAX_BODY_BYTES:
        raise _too_large()
    return b"".join(chunks)


def _too_large() -> ApiError:
    message = f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less."
    return ApiError(413, message, code="request_too_large")
