"""Parses JSON from clients and models, and enforces our rules on size, nesting and values."""

import json
import math
import re
import sys
from typing import Any

from coordinator.api.errors import invalid
from coordinator.api.limits import MAX_CONTAINERS, MAX_KEYS, MAX_NESTING, MAX_VALUES
from coordinator.errors import ApiError

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")  # the parser has joined whole pairs
_COUNTED = (
    (b"[{", MAX_CONTAINERS, "arrays and objects"),
    (b":", MAX_KEYS, "keys"),
    (b",", MAX_VALUES, "values"),
)


class _NotFinite(Exception):
    path = ""


def parse_json(data: bytes) -> Any:
    """Raises ApiError. The result has only finite numbers and text that UTF-8 can encode."""
    check_counts(data)
    try:
        return _checked(json.loads(data, parse_int=_integer), MAX_NESTING)
    except UnicodeDecodeError as error:
        raise _bad_body(f"is not valid UTF-8 at byte {error.start}. Encode it as UTF-8") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        reason = (
            f"{error.msg.removesuffix(' at')} at {place}" if error.doc.strip() else "it is empty"
        )
        raise _bad_body(f"is not valid JSON: {reason}") from None
    except RecursionError:
        raise _bad_body(f"is nested over {MAX_NESTING} levels deep. Flatten it") from None
    except _NotFinite as error:
        field = _whole_characters(error.path.lstrip(".")[:200]) or "body"
        raise invalid(field, "expected a finite number of ordinary size.") from None


def check_counts(data: bytes) -> None:
    """Counted before parsing, which takes up to twenty times the memory of the text."""
    if _excess(data) and (excess := _excess(_STRING.sub(b"", data))):
        raise _bad_body(f"holds over {excess}. Send less")


def _excess(data: bytes) -> str | None:
    for marks, limit, what in _COUNTED:
        if len(data) > limit and sum(map(data.count, marks)) > limit:
            return f"{limit:,} {what}"
    return None


def _integer(digits: str) -> float:
    """`int` would raise on a longer one, without saying where it is."""
    return int(digits) if len(digits) <= sys.int_info.default_max_str_digits else math.inf


def _checked(value: Any, levels: int) -> Any:
    kind = type(value)
    if kind is str:
        return _whole_characters(value)
    if kind is float and not math.isfinite(value):
        raise _NotFinite
    if kind is not dict and kind is not list:
        return value
    if not levels:
        raise RecursionError
    try:
        for key, child in value.items() if kind is dict else enumerate(value):
            value[key] = _checked(child, levels - 1)
    except _NotFinite as error:
        error.path = (f".{key}" if kind is dict else f"[{key}]") + error.path
        raise
    return {_whole_characters(key): value[key] for key in value} if kind is dict else value


def _whole_characters(text: str) -> str:
    """Half a surrogate pair, as JavaScript leaves when it cuts an emoji, becomes U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _bad_body(problem: str) -> ApiError:
    return ApiError(400, f"The request body {problem}.")
