"""Arguments written as one pair of tags for each key: strings raw, and other values JSON."""

from parsers.syntax import Slot, Tags
from runner.prompts.grammar.lark import Lark, Schema, either, literal, repeated
from runner.prompts.grammar.shapes import Shapes
from runner.prompts.grammar.strings import raw_string

_FREE_KEY = r'/[^<>"\s]{1,64}/'


def tag_pairs(lark: Lark, tags: Tags, schema: Schema) -> str:
    shapes = Shapes(schema)

    def pair(key: str, schema: Schema | bool) -> str:
        values = either(_value(lark, tags, shapes, shape) for shape in shapes.of(schema))
        return lark.rule(f"{lark.sequence(tags.head, {Slot.KEY: key})} {values}")

    def pairs(shape: Schema) -> str:
        if free := shapes.free_members(shape, _FREE_KEY):
            return repeated(pair(lark.terminal(free.key), free.schema), free.least, free.most)
        members = shapes.members(shape)
        listed = (pair(literal(key), value) + "?" * (not must) for key, value, must in members)
        return " ".join(listed) or '""'

    objects = [shape for shape in shapes.of(schema) if shape.get("type") == "object"]
    return either(map(pairs, objects or [{}]))


def _value(lark: Lark, tags: Tags, shapes: Shapes, shape: Schema) -> str:
    end = f"{literal(tags.padding)} {lark.mark(tags.closer)}"
    if isinstance(shape.get("const"), str):
        return f"{literal(shape['const'])} {end}"
    if shape.get("type") != "string":
        return f"{lark.json(shapes.standalone(shape))} {end}"
    return raw_string(lark, shape, tags.closer, tags.padding)
