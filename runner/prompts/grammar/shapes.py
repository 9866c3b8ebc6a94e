"""Takes a schema apart, for call formats whose arguments are not JSON."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from runner.prompts.grammar.lark import Schema
from runner.prompts.grammar.strings import PATTERNS, matching
from runner.prompts.schemas import follow

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_MAX_SHAPES = 4096  # nested choices multiply; leaving some out still gives valid arguments


class FreeMembers(NamedTuple):
    key: str  # a terminal's body
    schema: Schema | bool
    least: int
    most: int | None


class Shapes:
    """Reads a schema that is known to compile."""

    def __init__(self, root: Schema) -> None:
        self.root = root

    def of(self, schema: Schema | bool) -> list[Schema]:
        """The schema as alternatives, each with either a `const` or a single `type`."""
        found = zip(range(_MAX_SHAPES), self._expand([schema], {}, frozenset()), strict=False)
        return [shape for _, shape in found]

    def objects(self) -> list[Schema]:
        """The root's alternatives that can be a call's arguments."""
        return [shape for shape in self.of(self.root) if shape.get("type") == "object"] or [{}]

    def members(self, shape: Schema) -> list[tuple[str, Schema | bool, bool]]:
        """An object's declared keys in order, each with its schema and whether it is required."""
        required = shape.get("required", [])
        others = shape.get("additionalProperties", True)
        declared = shape.get("properties", {})
        declared = declared | {key: others for key in required if key not in declared}
        return [(key, value, key in required) for key, value in declared.items() if self.of(value)]

    def free_members(self, shape: Schema, key: str) -> FreeMembers | None:
        """The keys that the model may name itself: only where none is declared."""
        schema = shape.get("additionalProperties", True)
        if patterns := shape.get("patternProperties"):
            pattern, schema = next(iter(patterns.items()))
            key = f"{key} & {matching(pattern)}"
        least, most = shape.get("minProperties", 0), shape.get("maxProperties")
        closed = self.members(shape) or not self.of(schema) or most == 0
        return None if closed else FreeMembers(key, schema, least, most)

    def standalone(self, shape: Schema) -> Schema:
        """The shape as a schema, with all that its references point to."""
        if patterns := shape.get(PATTERNS):
            shape = shape | {"allOf": [{"pattern": pattern} for pattern in patterns]}
        if '"$ref"' not in json.dumps(shape):
            return shape
        whole = json.dumps(shape | {"$defs": {"root": self.root}})
        return dict(json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root')))

    def _expand(self, parts: list[Any], shape: Schema, seen: frozenset[str]) -> Iterator[Schema]:
        if not parts:
            yield from _split(shape)
            return
        part, *rest = parts
        if isinstance(part, bool):
            yield from self._expand(rest, shape, seen) if part else ()
            return
        part = dict(part)
        rest += part.pop("allOf", [])
        if reference := part.pop("$ref", None):
            if reference in seen:
                return
            rest, seen = [follow(self.root, reference), *rest], seen | {reference}
        if "oneOf" in part:
            rest.append({"anyOf": part.pop("oneOf")})
        for option in part.pop("anyOf", [True]):
            yield from self._expand([option, *rest], _merge(shape, part), seen)


def _merge(first: Schema, second: Schema) -> Schema:
    merged = first | second
    if "properties" in first and "properties" in second:
        ours, theirs = first["properties"], second["properties"]
        both = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
        merged["properties"] = ours | theirs | both
    for keyword in first.keys() & second.keys():
        if keyword == "required":
            merged[keyword] = first[keyword] + second[keyword]
        elif keyword in _LOWER + _UPPER:
            merged[keyword] = (max if keyword in _LOWER else min)(first[keyword], second[keyword])
        elif keyword == "enum":
            merged[keyword] = [value for value in first[keyword] if value in second[keyword]]
    if "pattern" in second:
        merged[PATTERNS] = [*first.get(PATTERNS, []), second["pattern"]]
    return merged


def _split(shape: Schema) -> Iterator[Schema]:
    shape = {key: value for key, value in shape.items() if key not in ("$defs", "definitions")}
    if "const" in shape or "enum" in shape:
        values = [shape["const"]] if "const" in shape else shape["enum"]
        yield from ({"const": value} for value in values)
    else:
        types = shape.get("type", _TYPES)
        yield from (shape | {"type": t} for t in ([types] if isinstance(types, str) else types))
