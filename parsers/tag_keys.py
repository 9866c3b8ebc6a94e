"""Reads what precedes a value in tags: its key, and its type where the family gives one."""

import re
from typing import NamedTuple

from parsers.blocks import Block
from parsers.cursor import LONGEST_KEY, Reads
from parsers.heads import significant, take_marker
from parsers.schema import Schema
from parsers.syntax import OTHER_TYPES, Maybe, Part, Slot, Tags, is_marker, markers_in

# `<KEY>`, `<parameter name="KEY">`, `<parameter=KEY` and the like.
_MISSPELLED = re.compile(r"""<?(?:\w++[ =:]++){0,2}(["']?)([^\s<>="']++)\1>?""")


class Key(NamedTuple):
    name: str
    string: bool | None = None  # whether the value is said to be a string
    unopened: bool = False  # the marker that opens the value is missing
    misspelled: bool = False


class KeyReader:
    def __init__(self, block: Block, tags: Tags, schema: Schema) -> None:
        self._block, self._tags, self._schema = block, tags, schema
        self._head = significant(tags.head)
        self._opener = next(markers_in(tags.head))

    def read(self) -> Reads[Key | None]:
        """Pass all that precedes a value, or else stay. A declared key may lack one marker."""
        block, last = self._block, self._head[-1]
        mark, slots = block.mark(), dict[Slot, str]()
        missing = yield from self._read_parts(self._head, slots)
        name = slots.get(Slot.KEY, "")
        if name not in self._schema.keys and name.strip("\"'") in self._schema.keys:
            name = name.strip("\"'")
            block.repairs += 1
        if missing > (name in self._schema.keys) or not name:
            block.reset(mark)
            return None
        block.repairs += missing
        kind, (string, other) = slots.get(Slot.TYPE), self._tags.types
        said = kind in (string, *([other] if other else OTHER_TYPES))
        unopened = is_marker(last) and block.units[block.position - 1] != last
        return Key(name, kind == string if said else None, unopened)

    def read_misspelled(self) -> Reads[Key | None]:
        """Pass a tag of another form that names a declared key, or else stay."""
        block = self._block
        if is_marker(self._head[-1]):
            return None
        mark = block.mark()
        opened = (yield from block.skip_space()) == self._opener
        start = block.position
        block.position += opened
        yield from block.read_until(">\n", LONGEST_KEY)
        block.position += (yield from block.peek()) == ">"
        written = block.since(start)
        tag = _MISSPELLED.fullmatch(written)
        if not tag or tag[2] not in self._schema.keys or (written[0] != "<" and written[-1] != ">"):
            block.reset(mark)
            return None
        block.repairs += 1
        return Key(tag[2], misspelled=True)

    def _read_parts(self, parts: list[Part], slots: dict[Slot, str]) -> Reads[int]:
        """Returns how many markers are missing, or 2 if these are not the parts at all."""
        block, missing = self._block, 0
        for place, part in enumerate(parts):
            if isinstance(part, Maybe):
                mark = block.mark()
                if (yield from self._read_parts(list(part), slots)):
                    block.reset(mark)
            elif isinstance(part, Slot):
                if (yield from block.skip_space()) == self._opener:
                    return 2
                stops = ("\n", str(parts[place + 1])[0].strip("<"))
                slots[part] = (yield from block.read_until(stops, LONGEST_KEY)).strip()
            elif part == self._tags.head[-1] and (yield from block.take(part)):
                yield from self._pass_double(part)
            elif not (yield from take_marker(block, part)):
                missing += 1 if is_marker(part) and Slot.KEY in parts else 2
            if missing > 1:
                break
        return missing

    def _pass_double(self, part: str) -> Reads[None]:
        """Other white space than one newline after the last marker is the value's."""
        block = self._block
        start = block.position
        block.position += (yield from block.peek()) == "\n"
        if is_marker(part) and (yield from block.peek()) == part:
            block.position += 1
            block.repairs += 1
        else:
            block.position = start
