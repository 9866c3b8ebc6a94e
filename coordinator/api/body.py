"""Reads a request's JSON body, whatever its content type claims."""

from typing import Any, TypeVar, cast

import msgspec
from starlette.requests import ClientDisconnect, Request

from coordinator.api.limits import MAX_BODY_BYTES
from coordinator.api.parsing import check_counts, parse_json
from coordinator.api.validation import validate
from coordinator.api.wire import encode
from coordinator.errors import ApiError
from tutti_proto.ipc.pool import Pool

T = TypeVar("T")

# Most clients read no answer until they have sent all, and see only a reset if we close earlier.
_MAX_DISCARDED_BYTES = 8 * MAX_BODY_BYTES
# A larger body is parsed in a child process: one `json.loads` can hold the GIL for seconds.
_INLINE_BYTES = 512 * 1024
_PARSERS = Pool(__name__, 2, idle_seconds=300)  # which outlasts most turns of an agent


class _Refusal(msgspec.Struct):
    message: str
    field: str | None
    code: str | None


async def read_json(request: Request, kind: type[T]) -> T:
    """The body as a `kind`. Raises ApiError, naming the field, for any other body."""
    return await decode_body(await read_body(request), kind)


async def decode_body(data: bytes, kind: type[T]) -> T:
    if len(data) <= _INLINE_BYTES:
        return validate(parse_json(data), kind)
    result: bytes | _Refusal = await _PARSERS.call_async(
        clean_body.__name__, data, kind, gives=cast(Any, bytes | _Refusal)
    )
    if isinstance(result, _Refusal):
        raise ApiError(400, result.message, field=result.field, code=result.code)
    return msgspec.json.decode(result, type=kind)


def clean_body(data: bytes, kind: type) -> bytes | _Refusal:
    """Runs in a child. Returns a valid body as plain UTF-8 JSON, which decodes quickly."""
    try:
        value = parse_json(data)
        validate(value, kind)
        clean = encode(value)
        check_counts(clean)  # the count of a UTF-16 body can be too low
    except ApiError as error:
        return _Refusal(error.message, error.field, error.code)
    return clean


async def read_body(request: Request) -> bytes:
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
    encoding = request.headers.get("content-encoding", "identity")
    if encoding.lower() != "identity":
        raise ApiError(415, f"Content-Encoding {encoding!r:.60} is not supported. Send plain JSON.")
    return b"".join(chunks)


def _too_large() -> ApiError:
    message = f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less."
    return ApiError(413, message, code="request_too_large")
