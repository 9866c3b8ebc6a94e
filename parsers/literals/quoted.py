"""Strings in quotation marks, with backslash escapes."""

import re
from collections.abc import Callable, Collection

from parsers.cursor import END, Cursor, Reads, shown
from parsers.jsontext import escape, escape_controls

QUOTES = {'"': '"', "'": "'", "`": "`", "“": "”", "‘": "’"}
NEXT_KEY = re.compile(r"""(["']?),\s*+([\w.-]++)\s*+[:=]\s*+""")
HELD = 64  # the end of an unescaped string is held back: it may turn out to be the next key
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def read_quoted(
    source: Cursor,
    write: Callable[[str], None],
    *,
    delimiter: str | None = None,
    ends: Collection[str] = (),
    at_end: Callable[[], Reads[bool]] | None = None,
) -> Reads[bool]:
    """With `at_end`, a quotation mark is text unless that finds the value to end there."""
    mark = QUOTES[source.units[source.position]]
    source.position += 1
    if (yield from source.peek()) == mark and (yield from source.take(mark * 2)):
        mark *= 3
    stops = (mark[0], "\\")
    slipped = mark != '"'
    write('"')
    while True:
        text = source.scan(stops)
        write(escaped := escape(text))
        slipped |= len(escaped) > len(text)
        unit = yield from source.peek()
        if unit == "\\":
            write((yield from _escape(source)))
        elif unit == mark[0] and (yield from source.take(mark)):
            if not at_end or len(mark) > 1 or (yield from source.look(at_end())):
                break
            if key_before(source, source.position - 1):
                return False
            write(escape(mark))
        elif unit == END or (unit in ends and (yield from source.look(cut_off(source, ends)))):
            return False
        elif unit == mark[0] or len(unit) > 1:
            source.position += 1
            if unit == delimiter:
                slipped = True
                break
            write(escape(shown([unit])))
    source.repairs += slipped
    write('"')
    return True


def _escape(source: Cursor) -> Reads[str]:
    source.position += 1
    letter = yield from source.read_until(limit=1)
    if letter and letter in '"\\/bfnrt':
        return "\\" + letter
    if letter == "'":
        return letter
    start = source.position
    size = _HEX_DIGITS.get(letter, 0)
    digits = yield from source.read_until(limit=size)
    if size and re.fullmatch(f"[0-9a-fA-F]{{{size}}}", digits):
        if size <= 4:
            return "\\u" + digits.zfill(4)
        if 0xFFFF < int(digits, 16) <= 0x10FFFF:
            return chr(int(digits, 16))
    source.position = start
    return "\\\\" + escape_controls(letter)


def cut_off(source: Cursor, ends: Collection[str]) -> Reads[bool]:
    """Whether the marker that ends a call, here in a string, does end it."""
    source.position += 1
    return (yield from source.skip_space()) in (END, *ends)


def key_before(source: Cursor, end: int) -> str:
    """The key that the text before a quotation mark ends with, as if that opened its value."""
    tail = "".join(source.units[max(0, end - HELD) : end])
    return next((key[2] for key in NEXT_KEY.finditer(tail) if key.end() == len(tail)), "")
