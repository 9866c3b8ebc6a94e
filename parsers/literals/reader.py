"""Reads brackets, commas, keys and scalars, and writes them as JSON."""

from collections.abc import Callable, Collection

from parsers.cursor import Cursor, Reads
from parsers.jsontext import PYTHON_WORDS, quote
from parsers.literals.context import ENDS_WORD, SCALAR, Container, Context
from parsers.literals.delimited import DelimitedReader
from parsers.literals.quoted import QUOTES, read_quoted
from parsers.schema import Schema
from parsers.syntax import Keywords

_CLOSERS = {"{": "}", "[": "]", "(": ")"}


class LiteralReader:
    """`delimiter` is a marker that quotes unescaped strings, and `ends` are those that end calls.

    With `keywords`, the value is a Python call's `(key=value, ...)`.
    """

    def __init__(
        self,
        source: Cursor,
        write: Callable[[str], None],
        *,
        delimiter: str | None = None,
        ends: Collection[str] = (),
        keywords: Keywords | None = None,
    ) -> None:
        self._source, self._write = source, write
        self._context = Context(source, delimiter, ends, keywords)
        self._delimited = DelimitedReader(self._context, write)

    def read(self, schema: Schema) -> Reads[bool]:
        source, stack, write = self._source, self._context.stack, self._write
        while True:
            space, unit = yield from self._context.space()
            write(space)
            if unit in _CLOSERS:
                source.position += 1
                is_object = unit == "{" or (self._context.keywords is not None and not stack)
                stack.append(Container(_CLOSERS[unit], schema, is_object))
                write("{" if is_object else "[")
            elif unit == self._context.delimiter:
                if not (yield from self._delimited.read(schema)):
                    return False
            elif not (yield from self._quoted() if unit in QUOTES else self._word(schema)):
                return False
            following = yield from self._next_member()
            if following is None:
                return not stack
            schema = following

    def _next_member(self) -> Reads[Schema | None]:
        """Pass closing brackets, a comma and a key. Returns the schema of the value after them."""
        source, stack = self._source, self._context.stack
        while stack:
            top = stack[-1]
            space, unit = yield from self._context.space()
            before = ""
            if comma := unit == "," and top.members > 0:
                source.position += 1
                source.repairs += yield from source.take(",")
                before = space
                space, unit = yield from self._context.space()
            if unit == top.closer or (unit in self._context.ends and len(stack) == 1):
                if unit == ")" and not (top.is_object or comma) and top.members == 1:
                    return None  # `(2)` is no tuple
                source.repairs += comma + (unit != top.closer)
                source.position += unit == top.closer
                self._write(space + ("}" if stack.pop().is_object else "]"))
                continue
            missing = top.members > 0 and not comma
            source.repairs += missing
            before += "," if top.members else ""
            top.members += 1
            if not top.is_object:
                self._write(before + space)
                return top.schema.item
            key, written = (yield from self._context.key(top)) or (None, "")
            if key is None or (missing and not self._context.may_follow(key)):
                return None
            top.keys.add(key)
            self._write(f"{before}{space + written if written else quote(key)}:")
            return top.schema.member(key)
        return None

    def _word(self, schema: Schema) -> Reads[bool]:
        source = self._source
        start = source.position
        word = yield from source.read_until(ENDS_WORD)
        scalar = SCALAR.match(word)
        unit = yield from source.look(source.skip_space())
        alone = scalar and scalar[0] == word
        if (
            self._context.delimiter
            and "string" in schema.types
            and not (alone and unit in tuple(",}]"))
        ):
            source.position = start
            return (yield from self._delimited.read_unopened(certain=True))
        if self._context.delimiter and not (
            scalar or schema.types or self._context.stack[-1].schema.keys
        ):
            source.position = start
            return (yield from self._delimited.read_unopened(certain=False))
        # With no comma, a scalar runs into the next key.
        if not scalar or not (alone or unit in (":", "=")):
            return False
        source.position = start + scalar.end()
        self._write(PYTHON_WORDS.get(scalar[0], scalar[0]))
        return True

    def _quoted(self) -> Reads[bool]:
        source, context = self._source, self._context
        python, repairs = context.keywords, source.repairs
        unescaped = python and not python.escaped and len(context.stack) == 1
        at_end = context.at_end if unescaped else None
        read = yield from read_quoted(
            source, self._write, delimiter=context.delimiter, ends=context.ends, at_end=at_end
        )
        if python:
            source.repairs = repairs  # other quotation marks than JSON's are no slip here
        return read
