"""Arguments written as one pair of tags for each key: strings raw, and other values JSON."""

from parsers.syntax import OTHER_TYPES, Slot, Tags
from runner.prompts.grammar.lark import Lark, Schema, either, literal, repeated
from runner.prompts.grammar.shapes import Shapes
from runner.prompts.grammar.strings import raw_string

_FREE_KEY = r'/[^<>"\s]{1,64}/'


def tag_pairs(lark: Lark, tags: Tags, schema: Schema) -> str:
    shapes = Shapes(schema)

    def pair(key: str, schema: Schema | bool) -> str:
        shaped = shapes.of(schema)
        groups = [[s for s in shaped if _is_string(s) is string] for string in (True, False)]
        kinds = (
            literal(tags.types[0]),
            either(map(literal, tags.types[1:] if tags.types[1] else OTHER_TYPES)),
        )
        return lark.rule(
            either(
                f"{lark.sequence(tags.head, {Slot.KEY: key, Slot.TYPE: kind})} "
                + either(_value(lark, tags, shapes, shape) for shape in group)
                for kind, group in zip(kinds, groups, strict=True)
                if group
            )
        )

    def pairs(shape: Schema) -> str:
        if free := shapes.free_members(shape, _FREE_KEY):
            return repeated(pair(lark.terminal(free.key), free.schema), free.least, free.most)
        members = shapes.members(shape)
        listed = (pair(literal(key), value) + "?" * (not must) for key, value, must in members)
        return " ".join(listed) or '""'

    return either(map(pairs, shapes.objects()))


def _is_string(shape: Schema) -> bool:
    return shape.get("type") == "string" or isinstance(shape.get("const"), str)


def _value(lark: Lark, tags: Tags, shapes: Shapes, shape: Schema) -> str:
    end = f"{literal(tags.padding)} {lark.mark(tags.closer)}"
    if isinstance(shape.get("const"), str):
        return f"{literal(shape['const'])} {end}"
    if shape.get("type") != "string":
        return f"{lark.json(shapes.standalone(shape))} {end}"
    return raw_string(lark, shape, tags.closer, tags.padding)
