"""Reads a call block, in any family, by the family's declaration."""

import re
from collections.abc import Callable, Collection, Generator
from functools import cache, partial

from parsers.blocks import Block
from parsers.cursor import END, Reads, shown
from parsers.elements import read_elements
from parsers.events import Call
from parsers.heads import HeadReader, significant, take_all, take_marker
from parsers.json_calls import JsonReader, begins_call
from parsers.jsontext import is_json, repeats_key
from parsers.literals import LiteralReader
from parsers.syntax import (
    BareKeys,
    CallFormat,
    CallSyntax,
    Elements,
    Json,
    JsonObject,
    Keywords,
    Slot,
    Tags,
    around,
    is_marker,
)
from parsers.tags import TagsReader


def read_block(block: Block, format: CallFormat) -> Reads[None]:
    """Try each syntax that the format accepts. The first whose head fits reads the block."""
    opener = block.units[0]
    # An opener that may be ordinary text counts only before the name of an offered tool.
    offered_only = block.tentative or opener in format.spelled
    for syntax in format.accepts:
        reader = call_reader(syntax, format.opens)
        if (yield from reader.read(block, offered_only or syntax.offered_only)):
            return
        block.reset((0, 0))
    block.position = not block.tentative
    if format.read and (not block.tentative or (opener == format.bare and not format.accepts)):
        block.tentative = False
        yield from _read_by_hand(block, format.read)


def _read_by_hand(
    block: Block, read: Callable[[Block, str], Generator[None, str, str]]
) -> Reads[None]:
    """Run a generator that is given the opener, and sent each further unit and then END.

    It hands its calls to `block.deliver`. It returns the last unit if that lies outside the block.
    """
    block.position = 1
    reader = read(block, block.units[0])
    next(reader)
    try:
        while (unit := (yield from block.peek())) != END:
            block.position += 1
            reader.send(unit)
        reader.send(END)
    except StopIteration as stop:
        block.position -= bool(unit and stop.value)


class CallReader:
    def __init__(self, syntax: CallSyntax, opens: Collection[str]) -> None:
        self._syntax = syntax
        self._head = HeadReader(syntax)
        self._tail = significant(around(syntax.call, Slot.BODY)[1])
        self._before, self._after = map(significant, around(syntax.section, Slot.CALLS))
        self._separator = significant(syntax.separator or ())
        self._ends = (*syntax.closers, *opens)
        self._json = JsonReader(syntax, self._ends)
        self._body_starts: tuple[str, ...] = ()  # what must follow a head that may be mere words
        if isinstance(syntax.body, Keywords):
            self._body_starts = ("(",)
        elif isinstance(syntax.body, Json) and not self._head.ends_in_marker:
            self._body_starts = ("{", "[", "`", *syntax.closers)

    def read(self, block: Block, offered_only: bool) -> Reads[bool]:
        """False if the block does not begin as this syntax does."""
        syntax = self._syntax
        if syntax.section and not (yield from self._open_section(block)):
            if not is_marker(syntax.call[0]):
                return False
            block.repairs += 1
            offered_only |= isinstance(syntax.body, Tags)
        name = yield from self._read_head(block, offered_only, first=True)
        if name is None:
            return False
        if block.deltas and offered_only:
            block.deltas.only = block.tools
        while name is not None:
            block.tentative = False
            call = yield from self._read_call(block, name)
            if call is None or (offered_only and call.name not in block.tools):
                return True
            block.deliver(call)
            if not syntax.section and syntax.separator is None:
                return True
            yield from take_all(block, self._separator)
            block.accept()
            name = yield from self._read_head(block, offered_only)
        yield from take_all(block, self._after)
        block.accept()
        return True

    def read_one(self, block: Block) -> Reads[Call | None]:
        """A call to an offered tool, which is not delivered."""
        name = yield from self._read_head(block, offered_only=True)
        call = None if name is None else (yield from self._read_call(block, name))
        return call if call and call.name in block.tools else None

    def _open_section(self, block: Block) -> Reads[bool]:
        opened = yield from take_marker(block, str(self._before[0]))
        if opened:
            yield from take_all(block, self._before[1:])
        return opened

    def _read_head(
        self, block: Block, offered_only: bool, *, first: bool = False
    ) -> Reads[str | None]:
        """Pass a call's head and return its name, which is "" if the body holds it. Or stay."""
        mark, body = block.mark(), self._syntax.body
        name = yield from self._head.read(block)
        if name is None and first:
            block.reset(mark)
            name = yield from self._head.read_unopened(block)
        if name and name not in block.tools:
            if isinstance(body, Tags | BareKeys):
                name = _without_namespace(block, name)
            if (offered_only or block.repairs > mark[1]) and name not in block.tools:
                name = None
        if name is not None and isinstance(body, JsonObject):
            fits = yield from block.look(begins_call(block, body, offered_only))
            name = name if fits else None
        elif name and self._body_starts:
            unit = yield from block.look(block.skip_space())
            name = name if unit in self._body_starts else None
        if name is None:
            block.reset(mark)
        return name

    def _next_call(self, block: Block) -> Reads[bool]:
        if self._syntax.section:
            yield from self._open_section(block)
        return (yield from self._read_head(block, offered_only=True)) is not None

    def _read_call(self, block: Block, name: str) -> Reads[Call | None]:
        body = self._syntax.body
        if isinstance(body, Json | JsonObject):
            call = yield from self._json.read(block, body if isinstance(body, JsonObject) else name)
        else:
            if block.deltas:
                block.deltas.begin(name)
            block.written.clear()
            arguments = yield from self._translate(block, name)
            if arguments and repeats_key(arguments, block.schema(name).keys):
                arguments = None
            call = Call(name, arguments) if arguments else None
        if call:
            yield from take_all(block, self._tail)
        if isinstance(body, Tags) and self._syntax.section:
            yield from block.look(block.skip_space())  # a cut before the section's end drops it
        return call

    def _translate(self, block: Block, name: str) -> Reads[str | None]:
        """Arguments that are not written as JSON."""
        match self._syntax.body:
            case BareKeys() as body:
                return (yield from self._read_bare_keys(block, name, body))
            case Elements() as body:
                read = yield from read_elements(block, body, block.schema(name))
                read = read and (yield from block.look(block.skip_space())) in (END, *self._ends)
            case Keywords() as body:
                reader = LiteralReader(block, block.write, ends=self._ends, keywords=body)
                yield from block.skip_space()
                read = yield from reader.read(block.schema(name))
            case _:
                return (yield from self._read_tags(block, name))
        return "".join(block.written) if read else None

    def _read_tags(self, block: Block, name: str) -> Reads[str | None]:
        reader = TagsReader(block, self._syntax, name, partial(self._next_call, block))
        arguments = yield from reader.read()
        unit = yield from block.look(block.skip_space())
        if arguments != "{}":
            return arguments if unit in (END, *self._ends) else None
        if self._syntax.section:
            return arguments if unit in self._syntax.closers else None
        # A lone word between the tags is a call only if it names a tool.
        return arguments if name in block.tools and unit in (END, *self._ends) else None

    def _read_bare_keys(self, block: Block, name: str, body: BareKeys) -> Reads[str | None]:
        unit = yield from block.look(block.skip_space())
        if unit not in ("{", "("):
            return "{}" if unit in self._syntax.closers else None
        yield from block.skip_space()
        start, repairs = block.mark()
        schema = block.schema(name)
        doubled = yield from block.look(block.take_any(["{{"], spaced=True))
        block.position += doubled
        keywords = Keywords() if unit == "(" else None
        reader = LiteralReader(
            block, block.write, delimiter=body.quote, ends=self._ends, keywords=keywords
        )
        if (yield from reader.read(schema)):
            if (yield from block.take("}")) or doubled or keywords:
                block.repairs += 1
            if (yield from block.look(block.skip_space())) in (END, *self._ends):
                return "".join(block.written)
        while (unit := (yield from block.peek())) not in (END, *self._ends):
            block.position += 1
        # With none of the schema's keys there is nothing to decide by, so it goes as written.
        text = shown('"' if u == body.quote else u for u in block.units[start : block.position])
        block.repairs = repairs
        known = schema.keys & set(re.findall(r"[\w.-]+", text))
        as_written = unit in self._syntax.closers and not (keywords or known or is_json(text))
        return text.rstrip() if as_written else None


call_reader = cache(CallReader)


def _without_namespace(block: Block, name: str) -> str | None:
    """The offered tool that `server:tool` ends with. None if there are several."""
    tools = [tool for tool in block.tools if name.endswith((f":{tool}", f".{tool}", f"/{tool}"))]
    if len(tools) > 1:
        return None
    block.repairs += len(tools)
    return tools[0] if tools else name
