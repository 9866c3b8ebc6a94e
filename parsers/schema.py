"""What a tool's schema says of its arguments, for formats that do not write their types."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

_TYPE_BY_CLASS = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}

_Node = Mapping[str, Any]


class Schema:
    """The schemas that may apply to one value. Junk in them is passed over."""

    def __init__(self, schemas: Iterable[object], root: object) -> None:
        self._root = root
        self._nodes = list(_alternatives(schemas, root))
        self._children: dict[str | None, Schema] = {}

    @classmethod
    def of(cls, parameters: object) -> "Schema":
        return cls([parameters], parameters)

    @cached_property
    def types(self) -> set[str]:
        return {name for node in self._nodes for name in _types(node)}

    @property
    def excludes_strings(self) -> bool:
        return bool(self.types) and "string" not in self.types

    @cached_property
    def choices(self) -> list[object]:
        return [choice for node in self._nodes for choice in _choices(node)]

    @cached_property
    def keys(self) -> set[str]:
        declared = (node.get("properties") for node in self._nodes)
        return {key for keys in declared if isinstance(keys, Mapping) for key in keys}

    def requires(self, key: str) -> bool:
        return any(key in _items(node.get("required")) for node in self._nodes)

    def expects(self, key: str) -> bool:
        """Whether a word is a likely key: it is declared, or else none is."""
        return key in self.keys if self.keys else key.isidentifier()

    def member(self, key: str) -> "Schema":
        name = key if key in self.keys else None
        if name not in self._children:
            found = (
                _child(node.get("properties"), key)
                if name is not None
                else node.get("additionalProperties")
                for node in self._nodes
            )
            self._children[name] = Schema(found, self._root)
        return self._children[name]

    @cached_property
    def item(self) -> "Schema":
        return Schema((node.get("items") for node in self._nodes), self._root)


def _types(schema: _Node) -> Iterator[str]:
    declared = schema.get("type")
    yield from (name for name in [declared, *_items(declared)] if isinstance(name, str))
    yield from (_TYPE_BY_CLASS.get(type(choice), "string") for choice in _choices(schema))
    if schema.get("nullable") is True:
        yield "null"


def _choices(schema: _Node) -> list[object]:
    return [schema["const"]] if "const" in schema else _items(schema.get("enum"))


def _alternatives(schemas: Iterable[object], root: object) -> Iterator[_Node]:
    """The schemas, and all that they refer to or combine. Cycles are passed over."""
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
