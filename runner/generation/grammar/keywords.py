"""Rewrites the keywords that schema libraries emit and a grammar cannot enforce as they stand."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from runner.generation.grammar.patterns import Translation, translate
from runner.prompts.grammar.lark import Schema
from runner.prompts.grammar.strings import FORMATS
from runner.prompts.schemas import follow

UNENFORCEABLE = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
# Without `$id` and `$schema`, every pointer is from the root and every draft is read alike.
_IGNORED = ("contentSchema", "x-guidance", "$id", "$schema")
_MAPS = ("properties", "patternProperties")
_CHILDREN = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINED = ("anyOf", "oneOf", "allOf")

_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LARGEST = 9 * 10**18

_UUID = re.compile(r"uuid\d?|guid")
# pydantic's Decimal, with its limits on the digits before and after the point, if it has any.
_DECIMAL = r"^(?!^[-+.]*$)"
_DIGITS = re.compile(r"\\d\{0,(\d+)\}\\\.\\d\{0,(\d+)\}")


def children(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """The schemas directly inside this one, each with the steps of a pointer to it."""
    found: list[tuple[str, Any]] = []
    for keyword, value in schema.items():
        if keyword in _MAPS and isinstance(value, dict):
            found += [(f"{keyword}/{name}", child) for name, child in value.items()]
        elif keyword in _CHILDREN + _COMBINED:
            listed = enumerate(value) if isinstance(value, list) else ()
            found += [(keyword, value), *((f"{keyword}/{i}", child) for i, child in listed)]
    return ((steps, child) for steps, child in found if isinstance(child, dict))


def relax(schema: Schema, root: Schema, *, lenient: bool) -> list[str]:
    """Change one schema in place, and return the keywords that are no longer enforced.

    `lenient` also drops what would otherwise be refused.
    """
    if schema.get("not") in ({}, True):  # zod's `never`, and its way to write "optional"
        schema.clear()
        schema["allOf"] = [False]
    for keyword in _IGNORED:
        schema.pop(keyword, None)
    ignored = ["uniqueItems"] if schema.pop("uniqueItems", False) else []
    if lenient:
        dropped = [keyword for keyword in UNENFORCEABLE if keyword in schema]
        if isinstance(reference := schema.get("$ref"), str) and not is_pointer(reference):
            dropped.append("$ref")
        for keyword in dropped:
            del schema[keyword]
        ignored += dropped
    if "propertyNames" in schema and not _name_keys(schema, schema.pop("propertyNames"), root):
        ignored.append("propertyNames")
    ignored += _translate_patterns(schema, lenient)
    if isinstance(name := schema.get("format"), str) and name not in FORMATS:
        if _UUID.fullmatch(name):
            schema["format"] = "uuid"
        else:
            del schema["format"]
            ignored += ["format"] * (schema.get("type") == "string")
    _clamp_bounds(schema)
    return ignored


def is_pointer(reference: str) -> bool:
    """Whether a `$ref` is a pointer into the same schema, and not an anchor or another document."""
    return reference.partition("/")[0] == "#"


def _translate_patterns(schema: Schema, lenient: bool) -> list[str]:
    """Returns what is not enforced. A pattern that is left as it stands is refused later."""
    ignored = []
    translations = []
    if isinstance(pattern := schema.get("pattern"), str):
        if pattern.startswith(_DECIMAL):
            schema["pattern"] = _decimal(pattern)
        elif translation := translate(pattern):
            schema["pattern"] = translation.pattern
            translations.append(translation)
        elif lenient or "format" in schema:  # zod spells each format out as a pattern too
            del schema["pattern"]
            ignored.append("pattern")
    if isinstance(by_key := schema.get("patternProperties"), dict):
        keys = [translate(key) or Translation(key, exact=True) for key in by_key]
        schema["patternProperties"] = {
            key.pattern: value for key, value in zip(keys, by_key.values(), strict=True)
        }
        translations += keys
    return ignored if all(each.exact for each in translations) else [*ignored, r"\b"]


def _clamp_bounds(schema: Schema) -> None:
    """Libraries write a type's whole range as bounds, and llguidance counts in 64 bits."""
    for keyword, sign in _BOUNDS.items():
        if isinstance(bound := schema.get(keyword), int | float) and bound * sign > _LARGEST:
            schema[keyword] = sign * _LARGEST


def _decimal(pattern: str) -> str:
    whole, fraction = digits.groups() if (digits := _DIGITS.search(pattern)) else ("", "")
    before = "0" if whole == "0" else f"[0-9]{{1,{whole}}}"
    after = "" if fraction == "0" else rf"(\.[0-9]{{1,{fraction}}})?"
    return f"^-?{before}{after}$"


def _name_keys(schema: Schema, names: Any, root: Schema) -> bool:
    """Say `propertyNames` in other keywords, if it lists the keys or gives their pattern.

    Returns whether it is enforced, which it also is if it allows any key.
    """
    with suppress(LookupError, TypeError, ValueError):
        names = follow(root, str(names["$ref"]))
    if names in (True, {}, {"type": "string"}):
        return True
    if not isinstance(names, dict) or schema.get("properties") or "patternProperties" in schema:
        return False
    value = schema.get("additionalProperties", True)
    if isinstance(keys := names.get("enum"), list):
        schema["properties"] = {key: value for key in keys if isinstance(key, str)}
    elif isinstance(pattern := names.get("pattern"), str) and translate(pattern):
        schema["patternProperties"] = {pattern: value}
    else:
        return False
    schema["additionalProperties"] = False
    return True
