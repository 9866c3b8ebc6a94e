"""Walks a schema, and refuses what would crash or stall llguidance rather than fail in it."""

import math
import re
from collections.abc import Iterator
from typing import Any

from runner.errors import InvalidRequest
from runner.generation.grammar.keywords import children
from runner.prompts.grammar.lark import Schema
from runner.prompts.schemas import follow

MAX_DEPTH = 32
# llguidance follows references by recursion. No chain is longer than all of them end to end.
MAX_REFERENCE_DEPTH = 1024
MAX_PROPERTIES = 1000  # of one object
MAX_MINIMUM = 10_000  # characters or items that a schema may require, as all may be forced at once

_REPEAT = re.compile(r"(\)?)\{(\d{1,18})")


class SchemaError(Exception):
    """The message completes a sentence that begins with the schema's name."""

    def refusal(self, subject: str, field: str) -> InvalidRequest:
        return InvalidRequest(f"{subject} {self}", field)

    @classmethod
    def at(cls, keyword: str, path: str, problem: str) -> "SchemaError":
        return cls(f"cannot be compiled: `{keyword}` at {path:.120} {problem}.")


def too_deep(path: str) -> SchemaError:
    return SchemaError(
        f"is nested past the maximum depth of {MAX_DEPTH}, at {path:.120}. "
        "Move the inner parts to `$defs`."
    )


def walk(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Each schema that the root uses, once. A caller may change one before it is looked into."""
    waiting, seen = [("#", root, 1)], set()
    references: dict[str, int] = {}
    while waiting:
        path, schema, depth = waiting.pop()
        if id(schema) in seen:
            continue
        if depth > MAX_DEPTH:
            raise too_deep(path)
        seen.add(id(schema))
        yield path, schema
        _check_size(path, schema)
        if "$ref" in schema:
            reference = schema["$ref"]
            if isinstance(target := _target(root, reference, path), dict):
                waiting.append((reference, target, 1))
            references[reference] = max(depth, references.get(reference, 0))
            if sum(references.values()) > MAX_REFERENCE_DEPTH:
                problem = f"takes all references past a depth of {MAX_REFERENCE_DEPTH} in sum"
                raise SchemaError.at("$ref", path, f"{problem}. Use fewer definitions")
        inner = [(f"{path}/{steps}", child, depth + 1) for steps, child in children(schema)]
        waiting += reversed(inner)


def check_recursion(root: Schema) -> None:
    """Refuse a definition that must contain itself, and so has no end. The schema compiles."""
    endless = {schema["$ref"]: path for path, schema in walk(root) if "$ref" in schema}
    while ending := [name for name in endless if _ends(follow(root, name), endless)]:
        for name in ending:
            del endless[name]
    for path in endless.values():
        raise SchemaError.at(
            "$ref", path, "always leads back to itself. Make the recursion optional"
        )


def _ends(schema: Any, endless: dict[str, str]) -> bool:
    if not isinstance(schema, dict):
        return True
    needed = list(schema.get("allOf", []))
    if schema.get("type") == "object":
        needed += map(schema.get("properties", {}).get, schema.get("required", []))
    elif schema.get("type") == "array" and schema.get("minItems"):
        needed += (schema.get("prefixItems") or [schema.get("items")])[: int(schema["minItems"])]
    options = schema.get("anyOf") or schema.get("oneOf") or [True]
    return (
        schema.get("$ref") not in endless
        and all(_ends(part, endless) for part in needed)
        and any(_ends(option, endless) for option in options)
    )


def _target(root: Schema, reference: object, path: str) -> Any:
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        raise SchemaError.at("$ref", path, "points outside the schema. Put its target in `$defs`")
    try:
        return follow(root, reference)
    except (LookupError, TypeError, ValueError):
        problem = f"points to {reference:.120}, which does not exist. Define it"
        raise SchemaError.at("$ref", path, problem) from None


def _check_size(path: str, schema: Schema) -> None:
    for keyword in ("properties", "required"):
        if isinstance(keys := schema.get(keyword), dict | list) and len(keys) > MAX_PROPERTIES:
            raise SchemaError.at(keyword, path, f"has {len(keys)} keys > {MAX_PROPERTIES} maximum")
    least = {key: schema.get(key) for key in ("minLength", "minItems", "minProperties")}
    least["pattern"] = _least_repeats(str(schema.get("pattern", "")))
    for keyword, count in least.items():
        if isinstance(count, int | float) and count > MAX_MINIMUM:
            raise SchemaError.at(
                keyword, path, f"requires a length past the maximum of {MAX_MINIMUM}"
            )


def _least_repeats(pattern: str) -> int:
    """An upper bound, which takes each repeated group to hold all of the others."""
    repeats = [(group, max(1, int(count))) for group, count in _REPEAT.findall(pattern)]
    longest = max((count for group, count in repeats if not group), default=1)
    return longest * math.prod(count for group, count in repeats if group)
