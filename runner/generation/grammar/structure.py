"""Walks a schema, and refuses what would crash or stall llguidance rather than fail in it."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from runner.generation.grammar.keywords import children, is_pointer
from runner.prompts.grammar.lark import Schema
from runner.prompts.schemas import follow

MAX_DEPTH = 32
# llguidance follows references by recursion. No chain is longer than all of them end to end.
MAX_REFERENCE_DEPTH = 1024
MAX_PROPERTIES = 1000  # of one object
MAX_MINIMUM = 10_000  # characters or items that one keyword may require
# llguidance computes a run of forced text in one call, on the engine's thread, with no limit.
MAX_FIXED_TEXT = 65_536

_REPEAT = re.compile(r"(\)?)\{(\d{1,18})")


class SchemaError(Exception):
    """The message completes a sentence that begins with the schema's name."""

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


def check_fixed_text(root: Schema) -> None:
    """Refuse a schema that could force a very long run of text. The schema compiles."""
    if (length := _fixed_text(root, root, {})) > MAX_FIXED_TEXT:
        raise SchemaError(
            f"prescribes too much of the reply: {length} characters of keys and constants > "
            f"{MAX_FIXED_TEXT} maximum. Require fewer items, or shorten the constants."
        )


def _fixed_text(schema: Any, root: Schema, known: dict[int, int]) -> int:
    """About the most characters that a value of this schema has without the model's choosing."""
    if not isinstance(schema, dict) or id(schema) in known:
        return known.get(id(schema), 0)
    known[id(schema)] = 0  # while it is measured, for a schema that contains itself

    required = set(map(str, _value(schema, "required", list)))
    target = follow(root, schema["$ref"]) if "$ref" in schema else None
    always, optional = sum(map(len, required)) + _fixed_text(target, root, known), 0
    for steps, child in children(schema):
        keyword, _, name = steps.partition("/")
        if keyword in ("allOf", "prefixItems") or (keyword == "properties" and name in required):
            always += _fixed_text(child, root, known)
        else:
            optional = max(optional, len(name) + _fixed_text(child, root, known))
    undeclared = required - _value(schema, "properties", dict).keys()
    least = schema.get("minItems")
    count = max(1, len(undeclared), int(least) if isinstance(least, int | float) else 0)
    constants = [schema.get("const", 0), *_value(schema, "enum", list)]
    constant = max(len(json.dumps(value, ensure_ascii=False)) for value in constants)
    pattern = _value(schema, "pattern", str)
    characters, groups = _least_repeats(pattern)
    spelled = max(constant, (len(pattern) + characters) * groups)
    known[id(schema)] = always + optional * count + spelled
    return known[id(schema)]


def _value(schema: Schema, keyword: str, kind: type) -> Any:
    """llguidance accepts any value for a keyword that does not apply to the schema's type."""
    return value if isinstance(value := schema.get(keyword), kind) else kind()


def _target(root: Schema, reference: object, path: str) -> Any:
    if not isinstance(reference, str) or not is_pointer(reference):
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
    least["pattern"] = math.prod(_least_repeats(_value(schema, "pattern", str)))
    for keyword, count in least.items():
        if isinstance(count, int | float) and count > MAX_MINIMUM:
            raise SchemaError.at(
                keyword, path, f"requires a length past the maximum of {MAX_MINIMUM}"
            )


def _least_repeats(pattern: str) -> tuple[int, int]:
    """Upper bounds for one character, and for groups, each taken to contain all of the others."""
    repeats = [(group, max(1, int(count))) for group, count in _REPEAT.findall(pattern)]
    longest = max((count for group, count in repeats if not group), default=1)
    return longest, math.prod(count for group, count in repeats if group)
