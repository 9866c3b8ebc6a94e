"""Reading the JSON Schemas that clients send, however loosely they are written."""

import json
from typing import Any
from urllib.parse import unquote

from runner.prompts.conversation import Json
from runner.prompts.limits import PromptLimits

# Characters of schemas written out again: references can double the text at every level.
REPEAT_LIMIT = 20_000
SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")


class Inliner:
    """Writes out `$ref` and `allOf`. A `$ref` stays if it is recursive, unknown or too large."""

    def __init__(self, root: Json, limits: PromptLimits) -> None:
        self._root = root
        self._limits = limits
        self._room = REPEAT_LIMIT
        self._written: set[str] = set()
        self._recursive: set[str] = set()
        self._left: list[str] = []
        self.schema = self._inline(root, ("#",))
        self.named: dict[str, Json] = {}  # what the references that stayed stand for
        for ref in self._left:  # which grows meanwhile
            if ref not in self.named:
                self.named[ref] = self._expand(self._target(ref), (ref,))

    def _expand(self, target: Json | None, within: tuple[str, ...]) -> Json:
        self._limits.expand(len(json.dumps(target, ensure_ascii=False)))
        return self._inline(target, within)

    def _inline(self, schema: Any, within: tuple[str, ...]) -> Json:
        if not isinstance(schema, dict):
            return {}
        own = {
            key: self._children(key, value, within)
            for key, value in schema.items()
            if key not in ("$defs", "definitions")
        }
        parts = own.pop("allOf") if isinstance(own.get("allOf"), list) else []
        if (target := self._target(own.get("$ref"))) is not None:
            if self._fits(own["$ref"], target, within):
                parts.append(self._expand(target, (*within, own.pop("$ref"))))
            else:
                self._left.append(own["$ref"])
        return _merge([*parts, own])

    def _fits(self, ref: str, target: Json, within: tuple[str, ...]) -> bool:
        if ref in within:
            self._recursive.update(within[within.index(ref) :])
        if ref in self._recursive:
            return False
        if ref not in self._written:
            self._written.add(ref)
            return True
        if self._room > 0:
            self._room -= len(json.dumps(target))
        return self._room > 0

    def _children(self, key: str, value: Any, within: tuple[str, ...]) -> Any:
        if key == "properties" and isinstance(value, dict):
            return {name: self._inline(child, within) for name, child in value.items()}
        if key in (*SCHEMA_LISTS, "items") and isinstance(value, list):
            return [self._inline(child, within) for child in value]
        if key in ("items", "additionalProperties") and isinstance(value, dict):
            return self._inline(value, within)
        return value

    def _target(self, ref: Any) -> Json | None:
        if not isinstance(ref, str) or not (ref == "#" or ref.startswith("#/")):
            return None
        try:
            node = follow(self._root, ref)
        except (LookupError, TypeError, ValueError):
            return None
        return node if isinstance(node, dict) else None


def follow(root: Json, reference: str) -> Any:
    """What a JSON pointer names. Raises LookupError, TypeError or ValueError if it is nothing."""
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target[int(key) if isinstance(target, list) else key]
    return target


def _merge(parts: list[Json]) -> Json:
    merged = {key: value for part in parts for key, value in part.items()}
    if fields := {name: field for part in parts for name, field in properties(part).items()}:
        merged["properties"] = fields
    if required := [name for part in parts for name in listed(part, "required")]:
        merged["required"] = required
    return merged


def properties(schema: Json) -> dict[str, Json]:
    value = schema.get("properties")
    return value if isinstance(value, dict) else {}


def listed(schema: Json, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []


def types(schema: Json) -> list[str]:
    """The declared types, or else the one that the other keywords imply."""
    declared = [t for t in listed(schema, "type") or [schema.get("type")] if isinstance(t, str)]
    implied = {"properties": "object", "items": "array", "prefixItems": "array"}
    return (
        list(dict.fromkeys(declared))
        or [kind for key, kind in implied.items() if key in schema][:1]
    )
