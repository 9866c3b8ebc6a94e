"""Gemma's arguments: like JSON, with bare keys and raw strings between quote markers."""

import json
import re
from typing import Any

from runner.prompts.grammar.lark import Lark, Schema, either, literal, repeated
from runner.prompts.grammar.shapes import Shapes
from runner.prompts.grammar.strings import raw_string

_BARE_KEY = re.compile(r'(?!\s)[^{}\[\],":]+(?<!\s)')
_FREE_KEY = r"/[\w.\-]{1,64}/"


class BareKeyValues:
    def __init__(self, lark: Lark, quote: str, root: Schema) -> None:
        self._lark, self._quote = lark, quote
        self._shapes = Shapes(root)
        self._scope = lark.reserve(json.dumps(root))[0]  # references mean nothing outside it

    def value(self, schema: Schema | bool) -> str:
        name, fresh = self._lark.reserve(self._scope + json.dumps(schema))
        if fresh:
            self._lark.define(name, either(map(self._shape, self._shapes.of(schema))))
        return name

    def _shape(self, shape: Schema) -> str:
        if "const" in shape:
            return self._constant(shape["const"])
        match shape["type"]:
            case "object":
                return f'"{{" {self._members(shape)} "}}"'
            case "array":
                return f'"[" {self._items(shape)} "]"'
            case "string":
                return (
                    f"{self._lark.mark(self._quote)} {raw_string(self._lark, shape, self._quote)}"
                )
        return self._lark.json(self._shapes.standalone(shape))

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            quote = self._lark.mark(self._quote)
            return f"{quote} {literal(value)} {quote}"
        if isinstance(value, dict):
            pairs = (f"{self._key(key)} {self._constant(v)}" for key, v in value.items())
            return '"{" ' + ' "," '.join(pairs) + ' "}"'
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        return literal(json.dumps(value))

    def _key(self, key: str) -> str:
        return literal(key + ":") if _BARE_KEY.fullmatch(key) else f'{self._constant(key)} ":"'

    def _members(self, shape: Schema) -> str:
        if free := self._shapes.free_members(shape, _FREE_KEY):
            pair = f'{self._lark.terminal(free.key)} ":" {self.value(free.schema)}'
            more = repeated(f'"," {pair}', free.least - 1, free.most and free.most - 1)
            return f"({pair} {more}){'' if free.least else '?'}"
        # Built from the last key back: what is left if no key has come yet, and if one has.
        first = later = '""'
        for key, schema, required in reversed(self._shapes.members(shape)):
            pair = f"{self._key(key)} {self.value(schema)}"
            first = self._lark.rule(f"{pair} {later}" + ("" if required else f" | {first}"))
            later = self._lark.rule(f'("," {pair}){"" if required else "?"} {later}')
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
        listed = [self.value(item) for item in (fixed or [others])[:most]]
        items = ' "," '.join(listed)
        if most is None or most > len(listed):
            item = f'"," {self.value(others)}'
            items += " " + repeated(item, least - len(listed), most and most - len(listed))
        return items if least else f"({items})?"
