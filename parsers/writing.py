"""Writes a call by its family's declaration, for prompts whose template cannot."""

import json
from collections.abc import Mapping
from typing import Any

from parsers.families import CALL_FORMATS
from parsers.jsontext import quote
from parsers.syntax import BareKeys, Body, Elements, JsonObject, Keywords, Maybe, Parts, Slot, Tags
from parsers.untagged import JSON_CALL

_TYPES = {bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def write_call(format: str | None, name: str, arguments: Mapping[str, Any]) -> str:
    """A call as the models of a call format write it. With no format, it is bare JSON."""
    syntax = (CALL_FORMATS[format].syntax if format else None) or JSON_CALL
    body = write_body(syntax.body, name, dict(arguments))
    slots = {Slot.NAME: name, Slot.BODY: body, Slot.ID: "call00000", Slot.INDEX: "0"}
    return fill(syntax.section or (Slot.CALLS,), {Slot.CALLS: fill(syntax.call, slots)})


def write_body(body: Body, name: str, arguments: Any) -> str:
    match body:
        case JsonObject(name=""):
            return _json({name: arguments})
        case JsonObject():
            index = {body.index: "0"} if body.index else {}
            return _json(index | {body.name: name, body.arguments: arguments})
        case Tags():
            return "".join(_pair(body, key, value) for key, value in arguments.items())
        case BareKeys():
            return _bare(body.quote, arguments)
        case Keywords():
            values = (f"{key}={_python(value)}" for key, value in arguments.items())
            return f"({', '.join(values)})"
        case Elements():
            return _elements(body, arguments)
    return _json(arguments)


def fill(parts: Parts, slots: Mapping[Slot, str]) -> str:
    written = []
    for part in parts:
        if isinstance(part, Maybe):
            part = fill(part, slots)
        elif isinstance(part, Slot):
            part = "\n" if part is Slot.SPACE else slots[part]
        written.append(part)
    return "".join(written)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _raw(value: Any) -> str:
    return value if isinstance(value, str) else _json(value)


def _python(value: Any) -> str:
    return quote(value) if isinstance(value, str) else repr(value)


def _pair(tags: Tags, key: str, value: Any) -> str:
    string, other = tags.types
    kind = string if isinstance(value, str) else other or _TYPES.get(type(value), "null")
    return fill(tags.pair, {Slot.KEY: key, Slot.TYPE: kind, Slot.VALUE: _raw(value)})


def _bare(mark: str, value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_bare(mark, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_bare(mark, item) for item in value) + "]"
    return f"{mark}{value}{mark}" if isinstance(value, str) else _json(value)


def _elements(body: Elements, value: Any) -> str:
    if not isinstance(value, dict | list):
        return _raw(value)
    members = value.items() if isinstance(value, dict) else [(body.item, item) for item in value]
    return "".join(f"{body.open}{k}>{_elements(body, v)}{body.close}{k}>" for k, v in members)
