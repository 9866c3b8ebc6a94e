"""Gives raw parameter values their JSON types, from the tool's schema."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from parsers.jsontext import PYTHON_WORDS, is_json, json_object, quote

_TYPE_BY_START = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_TYPE_BY_CLASS = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}

Schema = Mapping[str, Any]


def typed_arguments(values: Mapping[str, str], schema: object) -> str:
    """Write raw values as a JSON object. One that does not fit its type stays a string."""
    objects = list(_alternatives([schema], schema))
    return json_object(
        {
            key: _typed(raw, list(_alternatives(_property(objects, key), schema)))
            for key, raw in values.items()
        }
    )


def _typed(raw: str, schemas: list[Schema]) -> str:
    types = {name for schema in schemas for name in _types(schema)}
    literal = raw.strip()
    if types:
        literal = PYTHON_WORDS.get(literal, literal)
    if not is_json(literal) or any(raw in _choices(schema) for schema in schemas):
        return quote(raw)
    if literal.startswith('"'):  # strings are raw, so these quotes are part of the value
        return quote(raw)
    kind = _TYPE_BY_START.get(literal[0]) or (
        "integer" if literal.strip("-").isdigit() else "number"
    )
    fits = kind in types or (kind == "integer" and "number" in types)
    return literal if fits or "string" not in types else quote(raw)


def _types(schema: Schema) -> Iterator[str]:
    declared = schema.get("type")
    yield from (name for name in [declared, *_items(declared)] if isinstance(name, str))
    yield from (_TYPE_BY_CLASS.get(type(choice), "string") for choice in _choices(schema))
    if schema.get("nullable") is True:
        yield "null"


def _choices(schema: Schema) -> list[object]:
    return [schema["const"]] if "const" in schema else _items(schema.get("enum"))


def _property(objects: list[Schema], key: str) -> list[object]:
    named = [_child(schema.get("properties"), key) for schema in objects]
    return [schema for schema in named if schema is not None] or [
        schema.get("additionalProperties") for schema in objects
    ]


def _alternatives(schemas: Iterable[object], root: object) -> Iterator[Schema]:
    """The schemas, and all that they refer to or combine. Cycles and junk are passed over."""
    waiting, seen = list(schemas), set()
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        waiting.append(_resolve(schema.get("$ref"), root))
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += _items(schema.get(keyword))


def _resolve(reference: object, root: object) -> object:
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    for step in unquote(reference).split("/")[1:]:
        root = _child(root, step.replace("~1", "/").replace("~0", "~"))
    return root


def _child(node: object, key: str) -> object:
    if isinstance(node, list):
        node = {str(index): item for index, item in enumerate(node)}
    return node.get(key) if isinstance(node, Mapping) else None


def _items(value: object) -> list[object]:
    return value if isinstance(value, list) else []
