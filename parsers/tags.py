"""Reads arguments that are written as a pair of tags each, as in Qwen's XML and GLM.

Values are not escaped, so a tag in one is judged by what follows it and by the tool's schema.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from parsers.blocks import Block
from parsers.cursor import END, LONGEST_KEY, Reads, shown
from parsers.heads import significant, take_marker
from parsers.jsontext import json_object, quote
from parsers.syntax import OTHER_TYPES, CallSyntax, Maybe, Part, Slot, Tags, is_marker, markers_in
from parsers.values import RawValue

_CDATA, _CDATA_END = "<![CDATA[", "]]>"


class _Key(NamedTuple):
    name: str
    string: bool | None  # whether the value is said to be a string


class _Tag(Enum):
    """What a tag in a value turns out to be."""

    TEXT = auto()
    END = auto()
    AMBIGUOUS = auto()


class TagsReader:
    """`next_call` passes the start of a call to an offered tool, and says whether there was one."""

    def __init__(
        self, block: Block, syntax: CallSyntax, name: str, next_call: Callable[[], Reads[bool]]
    ) -> None:
        assert isinstance(syntax.body, Tags)
        self._block, self._syntax, self._tags = block, syntax, syntax.body
        self._schema, self._next_call = block.schema(name), next_call
        self._head = significant(self._tags.head)
        self._markers = list(markers_in(self._tags.head))
        self._values: dict[str, str] = {}
        self._key = ""
        self._later: set[str] | None = None

    def read(self) -> Reads[str | None]:
        block, values = self._block, self._values
        while key := (yield from self._read_key()):
            self._key = key.name
            block.repairs += key.name in values
            if block.deltas and key.name not in values:
                block.deltas.write(f"{', ' if values else '{'}{quote(key.name)}: ")
            value = yield from self._read_value(key)
            if value is None or values.setdefault(key.name, value) != value:
                return None
        return json_object(values)

    def _read_key(self) -> Reads[_Key | None]:
        """Pass all that precedes a value, or else stay. A declared key may lack one marker."""
        block = self._block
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
        return _Key(name, kind == string if said else None)

    def _read_parts(self, parts: list[Part], slots: dict[Slot, str]) -> Reads[int]:
        """Returns how many markers are missing, or 2 if these are not the parts at all."""
        block, missing = self._block, 0
        for place, part in enumerate(parts):
            if isinstance(part, Maybe):
                mark = block.mark()
                if (yield from self._read_parts(list(part), slots)):
                    block.reset(mark)
            elif isinstance(part, Slot):
                if (yield from block.skip_space()) in self._markers[:1]:
                    return 2
                stops = ("\n", str(parts[place + 1])[0].strip("<"))
                slots[part] = (yield from block.read_until(stops, LONGEST_KEY)).strip()
            elif part == self._tags.head[-1] and (yield from block.take(part)):
                # White space after the last marker is the value's.
                doubled = is_marker(part) and (yield from block.peek()) == part
                block.position += doubled
                block.repairs += doubled
            elif not (yield from take_marker(block, part)):
                missing += 1 if is_marker(part) and Slot.KEY in parts else 2
            if missing > 1:
                break
        return missing

    def _read_value(self, key: _Key) -> Reads[str | None]:
        block, tags = self._block, self._tags
        mark = block.mark()
        if (yield from block.skip_space()) == self._markers[0] and (
            yield from self._read_key()
        ) == key:
            block.repairs += 1  # the key's tags were written twice
        else:
            block.reset(mark)
        start = block.position
        cdata = tags.cdata and (yield from block.read_until("[", 2)) == "<!"
        if not (cdata and (yield from block.take(_CDATA[2:]))):
            cdata, block.position = False, start
        schema, repeated = self._schema.member(key.name), key.name in self._values
        value = RawValue(block, schema, cdata or key.string, tags.padding, silent=repeated)
        passed: set[str] = set()  # the tags that were taken for text
        while (unit := (yield from block.stream(value.feed))) != END:
            mark = block.mark()
            if cdata and block.since(block.position - len(_CDATA_END)) != _CDATA_END:
                tag = _Tag.TEXT
            else:
                tag = yield from self._judge(unit, passed, start)
            if tag is _Tag.END:
                return value.close(_CDATA_END if cdata else "")
            if tag is _Tag.AMBIGUOUS:
                return None
            block.reset(mark)
            block.position += 1
            passed.add(unit)
            value.feed(shown([unit]))
        return None

    def _judge(self, unit: str, passed: set[str], start: int) -> Reads[_Tag]:
        """At an END, the block is left where the value's own syntax ends."""
        block, closer, markers = self._block, self._tags.closer, self._markers
        if unit == closer:
            # A closer in the middle of a line is not doubled by one on the next line.
            mid_line = self._mid_line(start)
            block.position += 1
            if not mid_line or (yield from block.peek()) == closer:
                block.repairs += yield from block.take(closer)
            return _Tag.END if (yield from block.look(self._follows_value())) else _Tag.TEXT
        if unit in self._syntax.closers:
            if not (yield from block.look(self._ends_call())):
                return _Tag.TEXT
            blank = not block.since(start).strip()
            return self._unclosed(ambiguous=closer in passed or blank)
        if unit == markers[0]:
            return (yield from self._judge_key(closer in passed, start))
        if unit == markers[-1] and len(markers) > 2:
            before = block.since(max(start, block.position - 4)).rstrip()
            if closer in passed or before.endswith(markers[1]):
                return _Tag.AMBIGUOUS  # the start of a value whose key cannot be read
        if unit in self._syntax.openers and (yield from self._next_call()):
            return _Tag.AMBIGUOUS if (yield from self._read_key()) else _Tag.TEXT
        return _Tag.TEXT

    def _mid_line(self, start: int) -> bool:
        """Whether this tag is in the middle of a line, though the value began on its own."""
        units = self._block.units
        return units[start] == self._tags.padding != units[self._block.position - 1]

    def _unclosed(self, *, ambiguous: bool) -> _Tag:
        self._block.repairs += 1
        return _Tag.AMBIGUOUS if ambiguous else _Tag.END

    def _follows_value(self) -> Reads[bool]:
        unit = yield from self._block.skip_space()
        if unit in (END, *self._markers, *self._syntax.closers):
            return True
        if unit in self._syntax.openers:
            called = yield from self._next_call()
            return called and (yield from self._block.skip_space()) in (
                *self._markers,
                *self._syntax.closers,
            )
        return (yield from self._read_key()) is not None

    def _ends_call(self) -> Reads[bool]:
        """Whether a closing tag of the call is followed by another, by a call, or by nothing."""
        block, closers = self._block, self._syntax.closers
        later = closers[closers.index(block.units[block.position]) + 1 :]
        block.position += 1
        return (yield from block.skip_space()) in (END, *later) or (yield from self._next_call())

    def _judge_key(self, after_closer: bool, start: int) -> Reads[_Tag]:
        """A key's tag in a value: either the value was never closed, or it quotes the tag."""
        block, schema = self._block, self._schema
        key = yield from block.look(self._read_key())
        if not key or key.name in (self._key, *self._values):
            return _Tag.TEXT
        if self._mid_line(start) and not schema.requires(key.name):
            return _Tag.TEXT
        if key.name not in schema.keys:
            return _Tag.TEXT if schema.keys else _Tag.AMBIGUOUS
        if self._later is None:
            self._later = yield from block.look(self._later_keys())
        if key.name in self._later:
            return _Tag.TEXT
        return self._unclosed(ambiguous=after_closer or not block.since(start).strip())

    def _later_keys(self) -> Reads[set[str]]:
        """The keys that the rest of the call gives in the proper way."""
        block, keys = self._block, set[str]()
        while True:
            yield from block.read_until()
            unit = yield from block.peek()
            if unit == END:
                return keys
            block.position += 1
            if unit == self._tags.closer:
                if key := (yield from self._read_key()):
                    keys.add(key.name)
                elif (yield from block.skip_space()) in self._syntax.closers:
                    return keys
