"""Reads arguments that are written as a pair of tags each, as in Qwen's XML and GLM.

Values are not escaped, so a tag in one is judged by what follows it and by the tool's schema.
"""

import re
from collections.abc import Callable
from enum import Enum, auto

from parsers.blocks import Block
from parsers.cursor import END, Reads, shown
from parsers.jsontext import json_object, quote
from parsers.syntax import CallSyntax, Tags, markers_in
from parsers.tag_keys import Key, KeyReader
from parsers.values import RawValue

_CDATA, _CDATA_END = "<![CDATA[", "]]>"
_OPENERS_AHEAD = 4  # or each of many broken calls would read all those after it
_LAST_TAG = re.compile(r"(</[^<>\s]*+>?)\s*+\Z")
_NEW_LINE = re.compile(r"\n[ \t]*+\Z")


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
        self._keys = KeyReader(block, self._tags, self._schema)
        self._markers = list(markers_in(self._tags.head))
        self._values: dict[str, str] = {}
        self._key = ""
        self._later: set[str] | None = None
        self._quotes_tags = False  # the value holds what begins as a key's tag does

    def read(self) -> Reads[str | None]:
        block, values = self._block, self._values
        own_line = False
        while True:
            own_line |= (yield from block.peek()) == "\n"
            key = (yield from self._keys.read()) or (yield from self._keys.read_misspelled())
            if not key:
                return json_object(values)
            self._key, self._quotes_tags = key.name, False
            block.repairs += key.name in values
            if block.deltas and key.name not in values:
                block.deltas.write(f"{', ' if values else '{'}{quote(key.name)}: ")
            value = yield from self._read_value(key, own_line)
            if value is None or values.setdefault(key.name, value) != value:
                return None

    def _read_value(self, key: Key, own_line: bool) -> Reads[str | None]:
        """`own_line` says that the call's keys begin their lines."""
        block, tags = self._block, self._tags
        mark = block.mark()
        if (yield from block.skip_space()) == self._markers[0] and (
            yield from self._keys.read()
        ) == key:
            block.repairs += 1  # the key's tags were written twice
        else:
            block.reset(mark)
        if key.unopened and own_line:
            block.position += (yield from block.peek()) == "\n"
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
                unclosed = unit != tags.closer
                end = self._stray_end(value.text, own_line) if unclosed else ""
                if key.misspelled and unclosed and not end.strip():
                    return None  # neither of its tags is right
                written = value.close(_CDATA_END if cdata else end)
                # What cannot be a string, and holds tags, has run into another argument.
                merged = passed and written[0] == '"' and schema.excludes_strings
                return None if merged else written
            if tag is _Tag.AMBIGUOUS or (key.unopened and unit in self._markers):
                return None
            block.reset(mark)
            block.position += 1
            passed.add(unit)
            value.feed(shown([unit]))
        return None

    def _stray_end(self, text: str, own_line: bool) -> str:
        """What ends a value that was left open, and is no part of it: a wrong tag, or layout."""
        if tag := _LAST_TAG.search(text):
            by_key = tag[1] == f"</{self._key}>" and f"<{self._key}" not in text
            if by_key or tag[1] in self._markers or self._tags.closer.startswith(tag[1]):
                return tag[0]
        layout = own_line and not self._tags.padding and _NEW_LINE.search(text)
        return layout[0] if layout else ""

    def _judge(self, unit: str, passed: set[str], start: int) -> Reads[_Tag]:
        """At an END, the block is left where the value's own syntax ends."""
        block, closer, markers = self._block, self._tags.closer, self._markers
        if unit == closer:
            # A closer in the middle of a line is not doubled by one on the next line.
            mid_line = self._mid_line(start)
            block.position += 1
            if not mid_line or (yield from block.peek()) == closer:
                for _ in range(2):
                    block.repairs += yield from block.take(closer)
            ends = yield from block.look(self._follows_value())
            ends = ends or (yield from block.look(self._misspelled_key_follows(start)))
            return _Tag.END if ends else _Tag.TEXT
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
            return _Tag.AMBIGUOUS if (yield from self._keys.read()) else _Tag.TEXT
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
        return (yield from self._keys.read()) is not None

    def _misspelled_key_follows(self, start: int) -> Reads[bool]:
        end = self._block.position
        key = None if self._quotes_tags else (yield from self._keys.read_misspelled())
        if not key or key.name in (self._key, *self._values):
            return False
        # In a document of such tags, as in XML, the closer has a partner.
        stem = self._tags.closer.replace("/", "").removesuffix(">")
        self._quotes_tags = stem in shown(self._block.units[start:end])
        return not self._quotes_tags

    def _ends_call(self) -> Reads[bool]:
        """Whether a closing tag of the call is followed by another, by a call, or by nothing."""
        block, closers = self._block, self._syntax.closers
        later = closers[closers.index(block.units[block.position]) + 1 :]
        block.position += 1
        return (yield from block.skip_space()) in (END, *later) or (yield from self._next_call())

    def _judge_key(self, after_closer: bool, start: int) -> Reads[_Tag]:
        """A key's tag in a value: either the value was never closed, or it quotes the tag."""
        block, schema = self._block, self._schema
        key = yield from block.look(self._keys.read())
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
        block, keys, openers = self._block, set[str](), 0
        while True:
            yield from block.read_until()
            unit = yield from block.peek()
            openers += unit in self._syntax.openers
            if unit == END or openers > _OPENERS_AHEAD:
                return keys
            block.position += 1
            if unit == self._tags.closer:
                if key := (yield from self._keys.read()):
                    keys.add(key.name)
                elif (yield from block.skip_space()) in self._syntax.closers:
                    return keys
