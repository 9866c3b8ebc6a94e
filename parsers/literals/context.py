"""Where in a nested value the reading stands, and what may come next there."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from parsers.cursor import END, LONGEST_KEY, SPACES, Cursor, Reads
from parsers.jsontext import quote, unquote
from parsers.literals.quoted import read_quoted
from parsers.schema import Schema
from parsers.syntax import Keywords

ENDS_WORD = SPACES | set("{}[](),:=\"'")
SCALAR = re.compile(
    r"-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?|true|false|null|True|False|None"
)
_ENDS_KEY = frozenset('{}[],"')
_VALUE_START = re.compile(rf"\s*+(?:'|(?:{SCALAR.pattern})\s)")
_KEYWORD = re.compile(r"[^\s=:]++(?=\s*+=)")


@dataclass(slots=True)
class Container:
    closer: str
    schema: Schema
    is_object: bool
    keys: set[str] = field(default_factory=set)
    members: int = 0
    unquoted: bool = False  # an item had no quotes, so its comma may have been part of a string


@dataclass(slots=True)
class Context:
    source: Cursor
    delimiter: str | None
    ends: Collection[str]
    keywords: Keywords | None
    stack: list[Container] = field(default_factory=list)

    def space(self) -> Reads[tuple[str, str]]:
        source = self.source
        start = source.position
        unit = yield from source.skip_space()
        space = source.since(start) if source.position > start else ""
        return " " if space.strip(" \t\r\n") else space, unit

    def may_follow(self, key: str) -> bool:
        top = self.stack[-1]
        return top.is_object and key not in top.keys and top.schema.expects(key)

    def key(self, top: Container) -> Reads[tuple[str, str] | None]:
        """Pass a key and its colon. Returns the key, and its JSON text if it was quoted."""
        source = self.source
        unit = yield from source.skip_space()
        start = source.position
        parts: list[str] = []
        if unit in ('"', "'", self.delimiter):
            if not (yield from self._quoted_key(unit, parts.append)):
                return None
            key = unquote("".join(parts))
        else:
            key = _bare_key((yield from source.read_until(_ENDS_KEY, LONGEST_KEY)), top)
            source.position = start + len(key)
            key = key.strip() or None
        space, separator = yield from self.space()
        if key is None or separator not in (":", "="):
            return None
        source.position += 1
        source.repairs += separator != ("=" if top.closer == ")" else ":")
        return key, "".join([*parts, space]) if parts else ""

    def at_end(self) -> Reads[bool]:
        """Whether what comes next may follow a value."""
        source, top = self.source, self.stack[-1]
        unit = yield from source.skip_space()
        if comma := unit == ",":
            if not self.keywords:
                return True
            source.position += 1
            unit = yield from source.skip_space()
        if unit == top.closer:
            return not self.keywords or (yield from self._ends_call())
        if unit in self.ends:
            return True
        if not top.is_object:
            return unit == self.delimiter
        key, _ = (yield from self.key(top)) or (None, "")
        return key is not None and ((comma and len(key.split()) == 1) or self.may_follow(key))

    def _ends_call(self) -> Reads[bool]:
        """Whether a closing parenthesis is followed by another Python call, or by nothing."""
        source = self.source
        source.position += 1
        closed = (yield from source.take("]")) or not (yield from source.take(","))
        unit = yield from source.skip_space()
        if closed and (unit in (END, "`") or len(unit) > 1):
            return True
        name = yield from source.read_until(ENDS_WORD, LONGEST_KEY)
        return bool(name) and (yield from source.peek()) == "("

    def _quoted_key(self, opener: str, write: Callable[[str], None]) -> Reads[bool]:
        source = self.source
        if len(opener) == 1:
            return (yield from read_quoted(source, write))
        source.position += 1
        write(quote((yield from source.read_until())))
        return (yield from source.take(opener))


def _bare_key(run: str, top: Container) -> str:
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
