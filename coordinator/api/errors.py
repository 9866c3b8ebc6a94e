"""Each dialect's error shape."""

import logging
import re
from collections.abc import Mapping
from typing import Literal, TypeVar

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from coordinator.api.wire import json_response
from coordinator.errors import ApiError
from coordinator.security.caller import trace_id_of

T = TypeVar("T")

log = logging.getLogger(__name__)

_OLLAMA_ROUTES = frozenset(
    {"chat", "generate", "embed", "embeddings", "tags", "show", "ps", "version"}
    | {"pull", "push", "create", "copy", "delete", "blobs"}
)
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = _KINDS | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


class OpenAIErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(Struct):
    error: OpenAIErrorDetail


class AnthropicErrorDetail(Struct):
    type: str
    message: str


class AnthropicError(Struct):
    type: Literal["error"]
    error: AnthropicErrorDetail


class OllamaError(Struct):
    error: str


def invalid(field: str, problem: str) -> ApiError:
    """A 400 whose message starts with the field, as only OpenAI's shape has a place for it."""
    return ApiError(400, f"{field}: {problem}", field=field)


def required(value: T | None, field: str) -> T:
    """For a field that only some kinds of an object need."""
    if value is None:
        raise invalid(field, "this field is required.")
    return value


def unsupported(field: str, what: str, cure: str = "Remove it.") -> ApiError:
    message = f"{field}: {what} is not supported. {cure}"
    return ApiError(400, message, field=field, code="unsupported_parameter")


def as_api_error(error: Exception, scope: Scope) -> ApiError:
    """An unexpected exception's details go to the log, not to the client."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {scope['method']} {scope['path'][:200]}"
        return ApiError(error.status_code, f"{message}. /openapi.json lists the routes.")
    trace_id = trace_id_of(scope)
    log.error("request failed", exc_info=error, extra={"fields": {"request": trace_id}})
    return ApiError(500, f"The coordinator failed. Its log has the cause, under {trace_id}.")


def renamed(error: ApiError, field_names: Mapping[str, str]) -> ApiError:
    """Workers name a field as Chat Completions does. Name it as this dialect does, in the text."""
    if error.status != 400 or not error.field:
        return error
    theirs = re.split(r"[.\[]", error.field)[0]
    ours = field_names.get(theirs, theirs)
    message = error.message
    # Agents recognise an overflow by its exact words.
    if error.code != "context_length_exceeded":
        message = message.replace(theirs, ours, 1) if theirs in message else f"{ours}: {message}"
    return ApiError(400, message, field=error.field if ours == theirs else ours, code=error.code)


def openai_error(error: ApiError) -> OpenAIError:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _KINDS.get(error.status, kind)
    return OpenAIError(OpenAIErrorDetail(error.message, kind, error.field, error.code))


def anthropic_error(error: ApiError) -> AnthropicError:
    kind = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ANTHROPIC_KINDS.get(error.status, kind)
    return AnthropicError("error", AnthropicErrorDetail(kind, error.message))


def error_body(path: str, error: ApiError) -> Struct:
    root, _, rest = path.lstrip("/").partition("/")
    route = rest.partition("/")[0]
    if root == "v1" and route == "messages":
        return anthropic_error(error)
    if root == "api" and route in _OLLAMA_ROUTES:
        return OllamaError(error.message)
    return openai_error(error)


def error_response(path: str, error: ApiError) -> Response:
    headers = None if error.retry_after is None else {"Retry-After": str(error.retry_after)}
    return json_response(error_body(path, error), error.status, headers)
