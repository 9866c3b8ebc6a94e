"""Arguments written as one pair of tags for each key: strings raw, and other values JSON."""

from collections.abc import Callable
from dataclasses import dataclass

from runner.prompts.framing.lark import Lark, Schema, either, literal, repeated
from runner.prompts.framing.shapes import Shapes
from runner.prompts.framing.strings import raw_string

_FREE_KEY = r"/[^<>\s]{1,64}/"


@dataclass(frozen=True)
class Tags:
    before: Callable[[Lark, str], str]  # all that precedes the value, given the key's grammar
    closer: str
    padding: str  # between the value and its closer

    def arguments(self, grammar: Lark, schema: Schema) -> str:
        shapes = Shapes(schema)
        objects = [shape for shape in shapes.of(schema) if shape.get("type") == "object"]
        return either(self._pairs(grammar, shapes, shape) for shape in objects or [{}])

    def _pairs(self, grammar: Lark, shapes: Shapes, shape: Schema) -> str:
        def pair(key: str, schema: Schema | bool) -> str:
            values = either(self._value(grammar, shapes, value) for value in shapes.of(schema))
            return grammar.rule(f"{self.before(grammar, key)} {values}")

        if free := shapes.free_members(shape, _FREE_KEY):
            return repeated(pair(grammar.terminal(free.key), free.schema), free.least, free.most)
        pairs = [
            pair(literal(key), schema) + ("" if required else "?")
            for key, schema, required in shapes.members(shape)
        ]
        return " ".join(pairs) or '""'

    def _value(self, grammar: Lark, shapes: Shapes, shape: Schema) -> str:
        end = f"{literal(self.padding)} {grammar.mark(self.closer)}"
        if isinstance(shape.get("const"), str):
            return f"{literal(shape['const'])} {end}"
        if shape.get("type") != "string":
            return f"{grammar.json(shapes.standalone(shape))} {end}"
        if grammar.is_token(self.closer):
            text = grammar.terminal(f"({raw_string(shape, '')}) {literal(self.padding)}")
            return f"{text} {grammar.mark(self.closer)}"
        # One terminal, as the lexer is greedy and would take a spelled closer for more text.
        return grammar.terminal(f"({raw_string(shape, self.closer)}) {end}")
