"""Translates values that are nearly JSON, as they arrive: Gemma's, Python's, and JSON with slips.

What it has written is never taken back, so it can be streamed. It keeps the layout of what is JSON
already. A slip is repaired only if it has one reading; otherwise reading fails.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from parsers.cursor import END, LONGEST_KEY, SPACES, Cursor, Reads, shown
from parsers.jsontext import PYTHON_WORDS, escape, escape_controls, quote, unquote
from parsers.schema import Schema
from parsers.syntax import Keywords

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_QUOTES = {'"': '"', "'": "'", "`": "`", "“": "”", "‘": "’"}
_ENDS_WORD = SPACES | set("{}[](),:=\"'")
_ENDS_KEY = frozenset('{}[],"')
_SCALAR = re.compile(
    r"-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?|true|false|null|True|False|None"
)
_VALUE_START = re.compile(rf"\s*+(?:'|(?:{_SCALAR.pattern})\s)")
_KEYWORD = re.compile(r"[^\s=:]++(?=\s*+=)")
_KEY_IN_TEXT = re.compile(r"(?<![\w.-])([\w.-]++)\s*+[:=]")
_UNDECLARED_KEY = re.compile(r"\s[A-Za-z_]\w*+[:=](?![\s/])")
_NEXT_KEY = re.compile(r"""(["']?),\s*+([\w.-]++)\s*+[:=]\s*+""")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HELD = 64  # the end of an unescaped string is held back: it may turn out to be the next key


@dataclass(slots=True)
class _Container:
    closer: str
    schema: Schema
    is_object: bool
    keys: set[str] = field(default_factory=set)
    members: int = 0
    unquoted: bool = False  # an item had no quotes, so its comma may have been part of a string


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
        self._delimiter, self._ends, self._keywords = delimiter, ends, keywords
        self._stack: list[_Container] = []

    def read(self, schema: Schema) -> Reads[bool]:
        source, stack, write = self._source, self._stack, self._write
        while True:
            space, unit = yield from self._space()
            write(space)
            if unit in _CLOSERS:
                source.position += 1
                is_object = unit == "{" or (self._keywords is not None and not stack)
                stack.append(_Container(_CLOSERS[unit], schema, is_object))
                write("{" if is_object else "[")
            elif unit == self._delimiter:
                if not (yield from self._delimited(schema)):
                    return False
            elif not (yield from self._quoted(unit) if unit in _QUOTES else self._word(schema)):
                return False
            following = yield from self._next_member()
            if following is None:
                return not stack
            schema = following

    def _space(self) -> Reads[tuple[str, str]]:
        source = self._source
        start = source.position
        unit = yield from source.skip_space()
        space = source.since(start) if source.position > start else ""
        return " " if space.strip(" \t\r\n") else space, unit

    def _next_member(self) -> Reads[Schema | None]:
        """Pass closing brackets, a comma and a key. Returns the schema of the value after them."""
        source, stack = self._source, self._stack
        while stack:
            top = stack[-1]
            space, unit = yield from self._space()
            before = ""
            if comma := unit == "," and top.members > 0:
                source.position += 1
                source.repairs += yield from source.take(",")
                before = space
                space, unit = yield from self._space()
            if unit == top.closer or (unit in self._ends and len(stack) == 1):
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
            key, written = (yield from self._key(top)) or (None, "")
            if key is None or (missing and not self._may_follow(key)):
                return None
            top.keys.add(key)
            self._write(f"{before}{space + written if written else quote(key)}:")
            return top.schema.member(key)
        return None

    def _may_follow(self, key: str) -> bool:
        top = self._stack[-1]
        return top.is_object and key not in top.keys and top.schema.expects(key)

    def _key(self, top: _Container) -> Reads[tuple[str, str] | None]:
        """Pass a key and its colon. Returns the key, and its JSON text if it was quoted."""
        source = self._source
        unit = yield from source.skip_space()
        start = source.position
        parts: list[str] = []
        if unit in ('"', "'", self._delimiter):
            if not (yield from LiteralReader(source, parts.append)._plain_string(unit)):
                return None
            key = unquote("".join(parts))
        else:
            key = _bare_key((yield from source.read_until(_ENDS_KEY, LONGEST_KEY)), top)
            source.position = start + len(key)
            key = key.strip() or None
        space, separator = yield from self._space()
        if key is None or separator not in (":", "="):
            return None
        source.position += 1
        source.repairs += separator != ("=" if top.closer == ")" else ":")
        return key, "".join([*parts, space]) if parts else ""

    def _plain_string(self, opener: str) -> Reads[bool]:
        if len(opener) == 1:
            return (yield from self._quoted(opener))
        self._source.position += 1
        self._write(quote((yield from self._source.read_until())))
        return (yield from self._source.take(opener))

    def _word(self, schema: Schema) -> Reads[bool]:
        source = self._source
        start = source.position
        word = yield from source.read_until(_ENDS_WORD)
        scalar = _SCALAR.match(word)
        unit = yield from source.look(source.skip_space())
        alone = scalar and scalar[0] == word
        if self._delimiter and "string" in schema.types and not (alone and unit in tuple(",}]")):
            source.position = start
            return (yield from self._unopened(certain=True))
        if self._delimiter and not (scalar or schema.types or self._stack[-1].schema.keys):
            source.position = start
            return (yield from self._unopened(certain=False))
        # With no comma, a scalar runs into the next key.
        if not scalar or not (alone or unit in (":", "=")):
            return False
        source.position = start + scalar.end()
        self._write(PYTHON_WORDS.get(scalar[0], scalar[0]))
        return True

    def _unopened(self, *, certain: bool) -> Reads[bool]:
        """A string that lacks its opening delimiter or, if it is `certain` to be one, both."""
        source, top = self._source, self._stack[-1]
        start = source.position
        while True:
            yield from source.read_until(",}]")
            unit = yield from source.peek()
            if unit not in tuple(",}]") or (yield from source.look(self._ends_unquoted())):
                break
            source.position += 1
        text = source.since(start)
        if closed := unit == self._delimiter:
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
        source, top = self._source, self._stack[-1]
        if (yield from source.take(",")):
            return not top.is_object or (yield from self._key(top)) is not None
        closes = yield from source.take(top.closer)
        return closes and (yield from source.skip_space()) in (*",}]", END, *self._ends)

    def _quoted(self, mark: str) -> Reads[bool]:
        """A string with backslash escapes."""
        source, write = self._source, self._write
        source.position += 1
        mark = _QUOTES[mark]
        if (yield from source.peek()) == mark and (yield from source.take(mark * 2)):
            mark *= 3
        stops = (mark[0], "\\")
        # Templates that write Python calls do not escape their strings.
        unescaped = self._keywords is not None and not self._keywords.escaped
        lenient = unescaped and len(self._stack) == 1 and len(mark) == 1
        slipped = mark != '"'
        write('"')
        while True:
            text = source.scan(stops)
            write(escaped := escape(text))
            slipped |= len(escaped) > len(text)
            unit = yield from source.peek()
            if unit == "\\":
                write((yield from self._escape()))
            elif unit == mark[0] and (yield from source.take(mark)):
                if not lenient or (yield from source.look(self._at_end())):
                    break
                if _key_before(source, source.position - 1):
                    return False
                write(escape(mark))
            elif unit == END or (unit in self._ends and (yield from source.look(self._cut_off()))):
                return False
            elif unit == mark[0] or len(unit) > 1:
                source.position += 1
                if unit == self._delimiter:
                    slipped = True
                    break
                write(escape(shown([unit])))
        source.repairs += slipped and not self._keywords
        write('"')
        return True

    def _escape(self) -> Reads[str]:
        source = self._source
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

    def _delimited(self, schema: Schema) -> Reads[bool]:
        """A string between delimiters. A pair of them inside it stands for quotation marks."""
        source, write, units = self._source, self._write, self._source.units
        source.position += 1
        if (yield from source.peek()) == self._delimiter:
            doubled = yield from source.look(self._opens_again())
            source.position += doubled
            source.repairs += doubled
        start = sent = source.position
        inner = quoting = False  # within such a pair; after one has begun
        write('"')
        while True:
            source.scan()
            if source.position - sent > _HELD:
                write(escape(shown(units[sent : source.position - _HELD])))
                sent = source.position - _HELD
            end = source.position
            unit = yield from source.peek()
            if unit == self._delimiter:
                source.position += 1
                if not inner:
                    if (yield from source.look(self._closes_again())):
                        source.position += 1
                        source.repairs += 1
                        break
                    if (yield from source.look(self._at_end())):
                        break
                    if (key := _key_before(source, end)) and self._may_follow(key):
                        return self._close_early(schema, start, sent, end)
                    source.repairs += 1
                    if units[end - 1] == "," and not (quoting or self._stack[-1].is_object):
                        source.position = end = end - 1  # it opens the next item
                        break
                inner, quoting = not inner, True
                write(escape(shown(units[sent:end]) + '"'))
                sent = source.position
            elif unit == END or (unit in self._ends and (yield from source.look(self._cut_off()))):
                return not quoting and self._close_early(schema, start, sent, end)
            elif len(unit) > 1:
                source.position += 1
        write(escape(shown(units[sent:end])) + '"')
        return True

    def _opens_again(self) -> Reads[bool]:
        source = self._source
        source.position += 1
        if (yield from source.look(self._at_end())):
            return False
        yield from source.read_until()
        return (yield from self._closes_again())

    def _closes_again(self) -> Reads[bool]:
        again = (yield from self._source.peek()) == self._delimiter
        self._source.position += again
        return again and (yield from self._at_end())

    def _cut_off(self) -> Reads[bool]:
        """Whether the marker that ends a call, here in a string, does end it."""
        self._source.position += 1
        return (yield from self._source.skip_space()) in (END, *self._ends)

    def _close_early(self, schema: Schema, start: int, sent: int, end: int) -> bool:
        """End a string that lacks its closing delimiter, within the part that was held back."""
        source = self._source
        held = source.units[sent:end]
        tail = "".join(held)
        if "string" not in schema.types or len(tail) != len(held):
            return False
        found = next((key for key in _NEXT_KEY.finditer(tail) if self._may_follow(key[2])), None)
        if found and not found[1] and not (found.end() == len(tail) and source.position > end):
            return False  # `a,n:2` may be all of the string
        closers = r"\s*".join(re.escape(level.closer) for level in reversed(self._stack))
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

    def _at_end(self) -> Reads[bool]:
        """Whether what comes next may follow a value."""
        source, top = self._source, self._stack[-1]
        unit = yield from source.skip_space()
        if comma := unit == ",":
            if not self._keywords:
                return True
            source.position += 1
            unit = yield from source.skip_space()
        if unit == top.closer:
            return not self._keywords or (yield from self._ends_call())
        if unit in self._ends:
            return True
        if not top.is_object:
            return unit == self._delimiter
        key, _ = (yield from self._key(top)) or (None, "")
        return key is not None and ((comma and len(key.split()) == 1) or self._may_follow(key))

    def _ends_call(self) -> Reads[bool]:
        """Whether a closing parenthesis is followed by another Python call, or by nothing."""
        source = self._source
        source.position += 1
        closed = (yield from source.take("]")) or not (yield from source.take(","))
        unit = yield from source.skip_space()
        if closed and (unit in (END, "`") or len(unit) > 1):
            return True
        name = yield from source.read_until(_ENDS_WORD, LONGEST_KEY)
        return bool(name) and (yield from source.peek()) == "("


def _bare_key(run: str, top: _Container) -> str:
    """The key that a run of text begins with. Keys may hold colons, and so may what follows."""
    first, colon, rest = run.partition(":")
    if (keyword := _KEYWORD.match(run)) and (
        not colon or top.closer == ")" or keyword[0] in top.schema.keys
    ):
        return keyword[0]
    last = run.rpartition(":")[0]
    if first == last or last.strip() in top.schema.keys:
        return last
    return first if first.strip() in top.schema.keys or _VALUE_START.match(rest) else last


def _key_before(source: Cursor, end: int) -> str:
    """The key that the text before a quotation mark ends with, as if that opened its value."""
    tail = "".join(source.units[max(0, end - _HELD) : end])
    return next((key[2] for key in _NEXT_KEY.finditer(tail) if key.end() == len(tail)), "")
