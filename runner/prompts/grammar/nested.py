"""Arguments that nest, but not as JSON does: Gemma's, Python's keywords, and elements."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

from parsers.syntax import Elements
from parsers.writing import write_body
from runner.prompts.grammar.lark import Lark, Schema, either, literal, repeated
from runner.prompts.grammar.shapes import Shapes
from runner.prompts.grammar.strings import raw_string

_BARE_KEY = re.compile(r'(?![\s\'])[^{}\[\],":=]+(?<!\s)')
_FREE_KEY = r"/[\w.\-]{1,64}/"


class _Values(ABC):
    _comma = '","'

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._shapes = Shapes(root)
        self._scope = lark.reserve(json.dumps(root))[0]  # references mean nothing outside it

    def value(self, schema: Schema | bool) -> str:
        name, fresh = self._lark.reserve(self._scope + json.dumps(schema))
        if fresh:
            self._lark.define(name, either(map(self._shape, self._shapes.of(schema))))
        return name

    @abstractmethod
    def _shape(self, shape: Schema) -> str: ...

    @abstractmethod
    def _pair(self, key: str, schema: Schema | bool) -> str:
        """`key` is the key's grammar."""

    def _key(self, key: str) -> str:
        return literal(key)

    def _item(self, schema: Schema | bool) -> str:
        return self.value(schema)

    def _json(self, shape: Schema) -> str:
        return self._lark.json(self._shapes.standalone(shape))

    def _members(self, shape: Schema) -> str:
        lark, comma = self._lark, self._comma
        if free := self._shapes.free_members(shape, _FREE_KEY):
            pair = self._pair(lark.terminal(free.key), free.schema)
            more = repeated(f"{comma} {pair}", free.least - 1, free.most and free.most - 1)
            return f"({pair} {more}){'' if free.least else '?'}"
        # Built from the last key back: what is left if no key has come yet, and if one has.
        first = later = '""'
        for key, schema, required in reversed(self._shapes.members(shape)):
            pair = self._pair(self._key(key), schema)
            first = lark.rule(f"{pair} {later}" + ("" if required else f" | {first}"))
            later = lark.rule(f"({comma} {pair}){'' if required else '?'} {later}")
        return first

    def _items(self, shape: Schema) -> str:
        fixed, others = shape.get("prefixItems", []), shape.get("items", True)
        if isinstance(others, list):
            fixed, others = others, shape.get("additionalItems", True)
        least, most = shape.get("minItems", 0), shape.get("maxItems")
        if not self._shapes.of(others):
            most = len(fixed)
        if most == 0:
            return ""
        listed = [self._item(item) for item in (fixed or [others])[:most]]
        items = f" {self._comma} ".join(listed)
        if most is None or most > len(listed):
            item = f"{self._comma} {self._item(others)}"
            items += " " + repeated(item, least - len(listed), most and most - len(listed))
        return items if least else f"({items})?"


class BareKeyValues(_Values):
    def __init__(self, lark: Lark, root: Schema, quote: str) -> None:
        super().__init__(lark, root)
        self._quote = quote

    def _shape(self, shape: Schema) -> str:
        if "const" in shape:
            return self._constant(shape["const"])
        match shape["type"]:
            case "object":
                return f'"{{" {self._members(shape)} "}}"'
            case "array":
                return f'"[" {self._items(shape)} "]"'
            case "string":
                lark, quote = self._lark, self._quote
                return f"{lark.mark(quote)} {raw_string(lark, shape, quote)}"
        return self._json(shape)

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            quote = self._lark.mark(self._quote)
            return f"{quote} {literal(value)} {quote}"
        if isinstance(value, dict):
            pairs = (f'{self._key(key)} ":" {self._constant(v)}' for key, v in value.items())
            return '"{" ' + ' "," '.join(pairs) + ' "}"'
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        return literal(json.dumps(value))

    def _key(self, key: str) -> str:
        return literal(key) if _BARE_KEY.fullmatch(key) else self._constant(key)

    def _pair(self, key: str, schema: Schema | bool) -> str:
        return f'{key} ":" {self.value(schema)}'


class KeywordValues(_Values):
    """Values are JSON, which the parser reads as it does Python's literals."""

    _comma = '", "'

    def arguments(self) -> str:
        return f'"(" {either(map(self._members, self._shapes.objects()))} ")"'

    def _shape(self, shape: Schema) -> str:
        words = {"boolean": '"True" | "False" | ', "null": '"None" | '}
        return words.get(shape.get("type", ""), "") + self._json(shape)

    def _key(self, key: str) -> str:
        return literal(key if re.fullmatch(r"[\w.-]+", key) else literal(key))

    def _pair(self, key: str, schema: Schema | bool) -> str:
        return f'{key} "=" {self.value(schema)}'


class ElementValues(_Values):
    """A value's rule takes in the marker that closes it."""

    _comma = ""

    def __init__(self, lark: Lark, root: Schema, body: Elements) -> None:
        super().__init__(lark, root)
        self._body = body

    def arguments(self) -> str:
        return either(map(self._members, self._shapes.objects()))

    def _shape(self, shape: Schema) -> str:
        lark, close = self._lark, self._body.close
        if "const" in shape:
            return lark.mark(write_body(self._body, "", shape["const"]) + close)
        if shape["type"] == "string":
            return raw_string(lark, shape, close)
        inside = {"object": self._members, "array": self._items}.get(shape["type"], self._json)
        return f"{inside(shape)} {lark.mark(close)}"

    def _pair(self, key: str, schema: Schema | bool) -> str:
        return f'{self._lark.mark(self._body.open)} {key} ">" {self.value(schema)} {key} ">"'

    def _item(self, schema: Schema | bool) -> str:
        return self._pair(literal(self._body.item), schema)
