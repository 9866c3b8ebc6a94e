"""Takes a schema apart, for call formats whose arguments are not JSON."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from llguidance import regex_to_lark

from runner.prompts.framing.lark import ANY_TEXT, Schema

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MAX_SHAPES = 4096  # nested choices multiply; leaving some out still gives valid arguments


class Shapes:
    """Reads a schema that is known to compile."""

    def __init__(self, root: Schema) -> None:
        self.root = root

    def of(self, schema: Schema | bool) -> list[Schema]:
        """The schema as alternatives, each with either a `const` or a single `type`."""
        found = zip(range(_MAX_SHAPES), self._expand([schema], {}, frozenset()), strict=False)
        return [shape for _, shape in found]

    def members(self, shape: Schema) -> list[tuple[str, Schema | bool, bool]]:
        """An object's declared keys in order, each with its schema and whether it is required."""
        required = shape.get("required", [])
        others = shape.get("additionalProperties", True)
        declared = shape.get("properties", {})
        declared = declared | {key: others for key in required if key not in declared}
        return [(key, value, key in required) for key, value in declared.items() if self.of(value)]

    def free_member(self, shape: Schema) -> Schema | bool:
        """The schema of keys that the model may name itself: only where none is declared."""
        others: Schema | bool = shape.get("additionalProperties", True)
        closed = shape.get("patternProperties") or self.members(shape) or not self.of(others)
        return False if closed else others

    def standalone(self, shape: Schema) -> Schema:
        """The shape with all that its references point to."""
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


def follow(root: Schema, reference: str) -> Any:
    """What a JSON pointer names. Raises LookupError, TypeError or ValueError if it is nothing."""
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target[int(key) if isinstance(target, list) else key]
    return target


def _merge(first: Schema, second: Schema) -> Schema:
    merged = first | second
    if "properties" in first and "properties" in second:
        ours, theirs = first["properties"], second["properties"]
        both = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
        merged["properties"] = ours | theirs | both
    if "required" in first and "required" in second:
        merged["required"] = first["required"] + second["required"]
    return merged


def _split(shape: Schema) -> Iterator[Schema]:
    shape = {key: value for key, value in shape.items() if key not in ("$defs", "definitions")}
    if "const" in shape or "enum" in shape:
        values = [shape["const"]] if "const" in shape else shape["enum"]
        yield from ({"const": value} for value in values)
    else:
        types = shape.get("type", _TYPES)
        yield from (shape | {"type": t} for t in ([types] if isinstance(types, str) else types))


def raw_string(shape: Schema, closer: str) -> str:
    """A terminal's body for a string that is written unescaped, so must not hold `closer`."""
    parts = [f"/(?s:.{{{shape.get('minLength', 0)},{shape.get('maxLength', '')}}})/"]
    if "minLength" not in shape and "maxLength" not in shape:
        parts = [ANY_TEXT]
    if pattern := shape.get("pattern"):
        before = "" if pattern.startswith("^") else "(?s:.*)"
        anchored = re.search(r"(?<!\\)(\\\\)*\$$", pattern)
        core = regex_to_lark(pattern[not before : -1 if anchored else None], "dw")
        parts.append(f"/{before}(?:{core}){'' if anchored else '(?s:.*)'}/")
    if closer:
        parts.append(f"~/(?s:.*){regex_to_lark(re.escape(closer))}(?s:.*)/")
    return " & ".join(parts)
