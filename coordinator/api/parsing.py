"""Parses a body's JSON: quickly when it is clean, and patiently when it is not."""

import json
import math
import re
from collections.abc import Collection
from typing import Any

import msgspec

from coordinator.api.errors import invalid
from coordinator.api.limits import MAX_CONTAINERS, MAX_NESTING
from coordinator.errors import ApiError

# Escaped backslashes and whole pairs are matched only to step over them.
_SURROGATE = re.compile(
    r"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2}|[\ud800-\udfff])",
    re.IGNORECASE,
)
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_MAX_DIGITS = 400


def parse_json(data: bytes) -> Any:
    # Parsed, an empty array takes twenty times its bytes, so they are counted first.
    if _brackets(data) > MAX_CONTAINERS and _brackets(_STRING.sub(b"", data)) > MAX_CONTAINERS:
        problem = f"holds over {MAX_CONTAINERS:,} arrays and objects"
        raise ApiError(400, f"The request body {problem}. Send less.")
    try:
        try:
            value = msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError):
            value = _parse_patiently(data)
    except RecursionError:
        raise _too_deep() from None
    if nested_too_deeply(value):
        raise _too_deep()
    return value


def nested_too_deeply(value: Any) -> bool:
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


def _brackets(data: bytes) -> int:
    return data.count(b"[") + data.count(b"{") if len(data) > MAX_CONTAINERS else 0


def _parse_patiently(data: bytes) -> Any:
    """Windows tools write a BOM or UTF-16, JavaScript cuts emoji in half, and Python writes NaN."""
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
    except UnicodeDecodeError as error:
        problem = f"is not valid UTF-8 at byte {error.start}"
        raise ApiError(400, f"The request body {problem}. Encode it as UTF-8.") from None
    text = _SURROGATE.sub(lambda found: "\ufffd" if found[1] else found[0], text)
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        pass
    try:
        value = json.loads(text, parse_int=_integer)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        reason = f"{error.msg.removesuffix(' at')} at {place}" if text.strip() else "it is empty"
        raise ApiError(400, f"The request body is not valid JSON: {reason}.") from None
    if (path := _path_to_unreal_number(value)) is not None:
        raise invalid(
            path.lstrip(".")[:200] or "body", "expected a finite number of ordinary size."
        )
    return value


def _integer(digits: str) -> float:
    return int(digits) if len(digits) < _MAX_DIGITS else math.inf


def _path_to_unreal_number(value: Any) -> str | None:
    if type(value) is float:
        return None if math.isfinite(value) else ""
    if type(value) is dict or type(value) is list:
        for key, child in value.items() if type(value) is dict else enumerate(value):
            if (rest := _path_to_unreal_number(child)) is not None:
                return f".{key}{rest}" if type(key) is str else f"[{key}]{rest}"
    return None


def _too_deep() -> ApiError:
    return ApiError(400, f"The request body is nested over {MAX_NESTING} levels deep. Flatten it.")
