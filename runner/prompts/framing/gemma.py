"""Gemma's arguments: like JSON, with bare keys and raw strings between quote markers."""

import json
from typing import Any

from runner.prompts.framing.lark import Lark, Schema, either, literal
from runner.prompts.framing.shapes import Shapes, raw_string

_QUOTE = '<|"|>'
_FREE_KEY = r"/[\w.\-]{1,64}/"


def arguments(grammar: Lark, schema: Schema) -> str:
    return _Values(grammar, schema).value(schema)


class _Values:
    def __init__(self, grammar: Lark, root: Schema) -> None:
        self._grammar = grammar
        self._shapes = Shapes(root)
        self._scope = grammar.reserve(json.dumps(root))[0]  # references mean nothing outside it

    def value(self, schema: Schema | bool) -> str:
        name, fresh = self._grammar.reserve(self._scope + json.dumps(schema))
        if fresh:
            self._grammar.define(name, either(map(self._shape, self._shapes.of(schema))))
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
                return self._string(shape)
        return self._grammar.json(self._shapes.standalone(shape))

    def _string(self, shape: Schema) -> str:
        grammar = self._grammar
        quote = grammar.mark(_QUOTE)
        if grammar.is_token(_QUOTE):
            return f"{quote} {grammar.terminal(raw_string(shape, ''))} {quote}"
        return grammar.terminal(f"{quote} ({raw_string(shape, _QUOTE)}) {quote}")

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            quote = self._grammar.mark(_QUOTE)
            return f"{quote} {literal(value)} {quote}"
        if isinstance(value, dict):
            pairs = (f"{literal(key + ':')} {self._constant(v)}" for key, v in value.items())
            return '"{" ' + ' "," '.join(pairs) + ' "}"'
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        return literal(json.dumps(value))

    def _members(self, shape: Schema) -> str:
        if (others := self._shapes.free_member(shape)) is not False:
            pair = f'{_FREE_KEY} ":" {self.value(others)}'
            return f'({pair} ("," {pair})*)?'
        # Built from the last key back: what is left if no key has come yet, and if one has.
        first = later = '""'
        for key, schema, required in reversed(self._shapes.members(shape)):
            pair = f"{literal(key + ':')} {self.value(schema)}"
            first = self._grammar.rule(f"{pair} {later}" + ("" if required else f" | {first}"))
            later = self._grammar.rule(f'("," {pair}){"" if required else "?"} {later}')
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
            more = f"{max(0, least - len(listed))},{'' if most is None else most - len(listed)}"
            items += f' ("," {self.value(others)}){{{more}}}'
        return items if least else f"({items})?"
