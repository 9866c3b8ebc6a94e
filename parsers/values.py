"""Gives an unescaped value its JSON type, from the tool's schema."""

import re
from collections.abc import Callable

from parsers.blocks import Block
from parsers.cursor import Cursor
from parsers.jsontext import PYTHON_WORDS, escape, is_json, quote, unquote
from parsers.literals import LiteralReader
from parsers.schema import Schema

_TYPE_BY_START = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_MAY_BE_SCALAR = re.compile(r"\s*+(?:[-+.\deE]*+|true|false|null|True|False|None)\s*+")
_UNDECIDED = 64  # characters by which a value's type is told, before it is streamed
_HELD = 32  # the end of a value may be padding, a wrong tag, or the end of a CDATA section


def typed(raw: str, schema: Schema, *, string: bool | None = None) -> tuple[str, int]:
    """The value as JSON, and the repairs that it took. One that fits no type stays a string.

    `string` is what the model said of its type, in formats where it does.
    """
    types = set() if string is False else schema.types
    if string or (string is None and raw in schema.choices):
        return quote(raw), 0
    literal = raw.strip()
    if schema.types or string is False:
        literal = PYTHON_WORDS.get(literal, literal)
    # Strings are not quoted, so a value's own quotation marks are part of it.
    if is_json(literal) and literal[0] != '"' and (_fits(literal, types) or "string" not in types):
        return literal, 0
    if schema.excludes_strings:
        in_quotes = literal[:1] == literal[-1:] in ('"', "'")
        literal = (unquote(literal) or literal[1:-1]) if in_quotes else literal
        fixed, repairs = _translate(literal, schema)
        if fixed and _fits(fixed, schema.types):
            return fixed, max(repairs, 1)
    return quote(raw), 0


def _fits(literal: str, types: set[str]) -> bool:
    if literal[0] in _TYPE_BY_START:
        return _TYPE_BY_START[literal[0]] in types
    if literal[0] == '"':
        return False
    return "number" in types or ("integer" in types and literal.strip("-").isdigit())


def _translate(text: str, schema: Schema) -> tuple[str, int]:
    source, parts = Cursor(), list[str]()
    source.units, source.ended = list(text), True
    try:
        next(LiteralReader(source, parts.append).read(schema))
    except StopIteration as stop:
        if stop.value and source.position == len(text):
            return "".join(parts), source.repairs
    return "", 0


class RawValue:
    """Collects one value. If the block gives deltas, streams it once its type is certain."""

    def __init__(
        self,
        block: Block,
        schema: Schema,
        string: bool | None = None,
        padding: str = "",
        *,
        silent: bool = False,
    ) -> None:
        self._block, self._schema, self._string, self._padding = block, schema, string, padding
        self._parts: list[str] = []
        self._sent: list[str] = []
        self._held = ""
        self._deltas = None if silent else block.deltas
        self._undecided = self._deltas is not None
        self._stream: Callable[[str], None] | None = None

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def feed(self, text: str) -> None:
        self._parts.append(text)
        if self._undecided or self._stream:
            self._held += text
            if self._undecided and len(self._held) > _UNDECIDED:
                self._decide(self._held[:_UNDECIDED])
            if self._stream:
                self._stream(self._held[:-_HELD])
                self._held = self._held[-_HELD:]

    def close(self, suffix: str = "") -> str:
        """The value as JSON, less its padding and `suffix`."""
        raw = self.text.removeprefix(self._padding).removesuffix(suffix).removesuffix(self._padding)
        value, repairs = typed(raw, self._schema, string=self._string)
        self._block.repairs += repairs
        if deltas := self._deltas:
            sent = "".join(self._sent)
            if value.startswith(sent):
                deltas.write(value[len(sent) :])
            else:
                deltas.end(None)
        return value

    def _decide(self, start: str) -> None:
        self._undecided = False
        types, first = self._schema.types, start.lstrip()[:1]
        if first in ("{", "[", "("):
            string = "string" in types and _TYPE_BY_START.get(first) not in types
        else:
            string = not _MAY_BE_SCALAR.fullmatch(start) and ("string" in types or not types)
        if self._string or (self._string is None and (string or types == {"string"})):
            self._held = self._held.removeprefix(self._padding)
            self._send('"')
            self._stream = lambda text: self._send(escape(text))
        elif _TYPE_BY_START.get(first) in types & {"array", "object"} and "string" not in types:
            self._held = self._held.lstrip()
            self._stream = self._translator()

    def _translator(self) -> Callable[[str], None]:
        source = Cursor()
        reader = LiteralReader(source, self._send).read(self._schema)

        def feed(text: str) -> None:
            source.units += text
            next(reader, None)

        return feed

    def _send(self, piece: str) -> None:
        if piece and self._deltas:
            self._sent.append(piece)
            self._deltas.write(piece)
