"""Reads arguments that are written as nested elements, each named by its key."""

from dataclasses import dataclass

from parsers.blocks import Block
from parsers.cursor import END, LONGEST_KEY, Reads, shown
from parsers.jsontext import quote
from parsers.schema import Schema
from parsers.syntax import Elements
from parsers.values import RawValue

_EMPTY = {"array": "[]", "object": "{}", "null": "null"}


@dataclass
class _Parent:
    schema: Schema
    is_array: bool = False
    empty: bool = True


def read_elements(block: Block, body: Elements, schema: Schema) -> Reads[bool]:
    stack = [_Parent(schema)]
    block.write("{")
    while True:
        unit = yield from block.look(block.skip_space())
        if unit != body.open and (unit != body.close or len(stack) == 1):
            block.write("}")
            return len(stack) == 1
        if not (key := (yield from _read_tag(block))):
            return False
        if unit == body.close:
            block.write("]" if stack.pop().is_array else "}")
            continue
        parent = stack[-1]
        block.write(", " * (not parent.empty) + f"{quote(key)}: " * (not parent.is_array))
        parent.empty = False
        schema = parent.schema.item if parent.is_array else parent.schema.member(key)
        if (yield from block.look(block.skip_space())) == body.open:
            listed = (yield from block.look(_read_tag(block))) == body.item
            stack.append(_Parent(schema, listed and schema.types - {"null"} != {"object"}))
            block.write("[" if stack[-1].is_array else "{")
        elif not (yield from _read_leaf(block, body, schema)):
            return False


def _read_tag(block: Block) -> Reads[str]:
    yield from block.skip_space()
    block.position += 1
    key = yield from block.read_until(">", LONGEST_KEY)
    return key if (yield from block.take(">")) else ""


def _read_leaf(block: Block, body: Elements, schema: Schema) -> Reads[bool]:
    kinds = [kind for kind in _EMPTY if kind in schema.types and "string" not in schema.types]
    if kinds and (yield from block.peek()) == body.close:
        block.write(_EMPTY[kinds[0]])
    else:
        value = RawValue(block, schema)
        while (unit := (yield from block.stream(value.feed))) != body.close:
            if unit in (END, body.open):
                return False
            block.position += 1
            value.feed(shown([unit]))
        block.written.append(value.close())
    return bool((yield from _read_tag(block)))
