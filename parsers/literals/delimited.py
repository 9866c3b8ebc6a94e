"""Gemma's strings, which stand unescaped between two markers."""

import re
from collections.abc import Callable

from parsers.cursor import END, Reads, shown
from parsers.jsontext import escape, quote
from parsers.literals.context import Context
from parsers.literals.quoted import HELD, NEXT_KEY, cut_off, key_before
from parsers.schema import Schema

_KEY_IN_TEXT = re.compile(r"(?<![\w.-])([\w.-]++)\s*+[:=]")
_UNDECLARED_KEY = re.compile(r"\s[A-Za-z_]\w*+[:=](?![\s/])")


class DelimitedReader:
    def __init__(self, context: Context, write: Callable[[str], None]) -> None:
        self._context, self._source, self._write = context, context.source, write

    def read(self, schema: Schema) -> Reads[bool]:
        """A string between delimiters. A pair of them inside it stands for quotation marks."""
        source, write, units = self._source, self._write, self._source.units
        source.position += 1
        if (yield from source.peek()) == self._context.delimiter:
            doubled = yield from source.look(self._opens_again())
            source.position += doubled
            source.repairs += doubled
        start = sent = source.position
        inner = quoting = False  # within such a pair; after one has begun
        write('"')
        while True:
            source.scan()
            if source.position - sent > HELD:
                write(escape(shown(units[sent : source.position - HELD])))
                sent = source.position - HELD
            end = source.position
            unit = yield from source.peek()
            if unit == self._context.delimiter:
                source.position += 1
                if not inner:
                    if (yield from self._closed()):
                        break
                    if (key := key_before(source, end)) and self._context.may_follow(key):
                        return self._close_early(schema, start, sent, end)
                    if units[end - 1].isalnum() and (yield from source.look(self._at_key())):
                        return False  # or a comma is missing, before a key that is not declared
                    source.repairs += 1
                    if units[end - 1] == "," and not (quoting or self._context.stack[-1].is_object):
                        source.position = end = end - 1  # it opens the next item
                        break
                inner, quoting = not inner, True
                write(escape(shown(units[sent:end]) + '"'))
                sent = source.position
            elif unit == END or (
                unit in self._context.ends
                and (yield from source.look(cut_off(source, self._context.ends)))
            ):
                return not quoting and self._close_early(schema, start, sent, end)
            elif len(unit) > 1:
                source.position += 1
        write(escape(shown(units[sent:end])) + '"')
        return True

    def read_unopened(self, *, certain: bool) -> Reads[bool]:
        """A string that lacks its opening delimiter or, if it is `certain` to be one, both."""
        source, top = self._source, self._context.stack[-1]
        start = source.position
        while True:
            yield from source.read_until(",}]")
            unit = yield from source.peek()
            if unit not in tuple(",}]") or (yield from source.look(self._ends_unquoted())):
                break
            source.position += 1
        text = source.since(start)
        if closed := unit == self._context.delimiter:
            source.position += 1
        elif not certain or _UNDECLARED_KEY.search(text):
            return False
        else:
            text, top.unquoted = text.strip(), True
        merged = any(not certain or key in top.schema.keys for key in _KEY_IN_TEXT.findall(text))
        if not text.strip() or merged or (closed and top.unquoted and not top.is_object):
            return False
        source.repairs += 1
        self._write(quote(text))
        return True

    def _ends_unquoted(self) -> Reads[bool]:
        source, top = self._source, self._context.stack[-1]
        if (yield from source.take(",")):
            return not top.is_object or (yield from self._context.key(top)) is not None
        closes = yield from source.take(top.closer)
        return closes and (yield from source.skip_space()) in (*",}]", END, *self._context.ends)

    def _closed(self) -> Reads[bool]:
        """Whether the delimiter just passed ends the string. If it is doubled, pass that too."""
        source = self._source
        if (yield from source.look(self._closes_again())):
            source.position += 1
            source.repairs += 1
            return True
        return (yield from source.look(self._context.at_end()))

    def _at_key(self) -> Reads[bool]:
        key = yield from self._context.key(self._context.stack[-1])
        return key is not None and len(key[0].split()) == 1

    def _opens_again(self) -> Reads[bool]:
        source = self._source
        source.position += 1
        if (yield from source.look(self._context.at_end())):
            return False
        yield from source.read_until()
        return (yield from self._closes_again())

    def _closes_again(self) -> Reads[bool]:
        again = (yield from self._source.peek()) == self._context.delimiter
        self._source.position += again
        return again and (yield from self._context.at_end())

    def _close_early(self, schema: Schema, start: int, sent: int, end: int) -> bool:
        """End a string that lacks its closing delimiter, within the part that was held back."""
        source = self._source
        held = source.units[sent:end]
        tail = "".join(held)
        if "string" not in schema.types or len(tail) != len(held):
            return False
        found = next(
            (key for key in NEXT_KEY.finditer(tail) if self._context.may_follow(key[2])), None
        )
        if found and not found[1] and not (found.end() == len(tail) and source.position > end):
            return False  # `a,n:2` may be all of the string
        closers = r"\s*".join(re.escape(level.closer) for level in reversed(self._context.stack))
        if not found and source.position == end < len(source.units):
            found = re.search(rf"""(["']?){closers}\s*$""", tail)
        if not found:
            return False
        text = shown(source.units[start : sent + found.start()])
        # A bracket or a quotation mark that has a partner in the string may belong to it.
        if text.count("{") != text.count("}") or (found[1] and text.count(found[1]) % 2):
            return False
        self._write(escape(tail[: found.start()]) + '"')
        source.position = sent + found.end(1)
        source.repairs += 1
        return True
