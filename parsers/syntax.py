"""What a family is declared with. Its parser and its grammar are both derived from this data.

A syntax is a tuple of parts, in the order in which the model writes them. A string with a `<` in
it, or a word in square brackets, is a marker. Other strings are text. White space is written as
declared, and any amount of it is read.
"""

import re
from collections.abc import Callable, Collection, Generator, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any

OTHER_TYPES = ("number", "integer", "boolean", "null", "array", "object")  # than string


class Slot(Enum):
    """A part that varies."""

    CALLS = auto()  # in a section
    NAME = auto()
    BODY = auto()  # the arguments, or the JSON object that holds the name too
    ID = auto()  # a call's id, which is not kept
    INDEX = auto()  # a call's number, likewise
    KEY = auto()
    TYPE = auto()  # whether the value is a string: see `Tags.types`
    VALUE = auto()
    SPACE = auto()  # a little white space, or none


class Maybe(tuple["Part", ...]):
    """Parts that are left out together, or not at all."""

    def __new__(cls, *parts: "Part") -> "Maybe":
        return super().__new__(cls, parts)


Part = str | Slot | Maybe
Parts = tuple[Part, ...]


@cache
def is_marker(part: Part) -> bool:
    return isinstance(part, str) and ("<" in part or (part[0], part[-1]) == ("[", "]"))


def markers_in(parts: Parts) -> Iterator[str]:
    for part in parts:
        if isinstance(part, Maybe):
            yield from markers_in(part)
        elif isinstance(part, str) and is_marker(part):
            yield part


def around(parts: Parts, slot: Slot) -> tuple[Parts, Parts]:
    """The parts before a slot, and those after it."""
    place = parts.index(slot) if parts else 0
    return parts[:place], parts[place + 1 :]


def split_marker(marker: str, tokens: Collection[str]) -> list[str]:
    """Split a marker as a tokenizer would: text at the even places, added tokens at the odd."""
    if marker in tokens:
        return ["", marker, ""]
    inside = sorted((token for token in tokens if token and token in marker), key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, inside))})", marker) if inside else [marker]


@dataclass(frozen=True)
class Json:
    """The body is the arguments, as JSON."""


@dataclass(frozen=True)
class JsonObject:
    """The body is a JSON object with these keys. With no `name`, it is `{NAME: ARGUMENTS}`."""

    name: str = "name"
    arguments: str = "arguments"
    index: str = ""  # comes first
    id: str = ""  # comes last, if at all


@dataclass(frozen=True)
class Tags:
    """The body is `pair` for each argument. Strings are not escaped, and other values are JSON."""

    pair: Parts
    types: tuple[str, str] = ("string", "")  # TYPE for a string, and for the rest ("": JSON's name)
    cdata: bool = False  # a string may be a CDATA section

    @cached_property
    def head(self) -> Parts:
        return around(self.pair, Slot.VALUE)[0]

    @cached_property
    def closer(self) -> str:
        return str(self.pair[-1])

    @cached_property
    def padding(self) -> str:
        """The white space on each side of a value that is no part of it."""
        return "".join(map(str, around(self.pair, Slot.VALUE)[1][:-1]))


@dataclass(frozen=True)
class BareKeys:
    """The body is like JSON, with bare keys and with unescaped strings between `quote` markers."""

    quote: str


@dataclass(frozen=True)
class Keywords:
    """The body is a Python call's `(key=value, ...)`."""

    escaped: bool = True  # or a string may hold its own quotation marks


@dataclass(frozen=True)
class Elements:
    """The body nests `open KEY> VALUE close KEY>`. Each of an array's keys is `item`."""

    open: str
    close: str
    item: str = "item"


Body = Json | JsonObject | Tags | BareKeys | Keywords | Elements


@dataclass(frozen=True, eq=False)
class CallSyntax:
    call: Parts
    body: Body = Json()
    section: Parts = ()  # what surrounds the calls
    separator: Parts | None = None  # between calls; with None, each call has its own section
    single: bool = False  # a turn holds one call
    offered_only: bool = False  # it may be ordinary text, so it must name an offered tool

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """What begins a section, and what begins a call."""
        firsts = (*self.section[:1], self.call[0])
        return tuple(part for part in firsts if isinstance(part, str))

    @cached_property
    def closers(self) -> tuple[str, ...]:
        """The markers after a body."""
        after = around(self.call, Slot.BODY)[1] + around(self.section, Slot.CALLS)[1]
        return tuple(markers_in(after))

    @property
    def markers(self) -> Iterator[str]:
        yield from markers_in(self.section + self.call)
        match self.body:
            case Tags(pair):
                yield from markers_in(pair)
            case BareKeys(quote):
                yield quote
            case Elements(opener, closer):
                yield from (opener, closer)


@dataclass(frozen=True, kw_only=True)
class Syntax:
    signs: tuple[str, ...]  # patterns that a chat template of this format has, all of them
    tokens: tuple[str, ...] = ()  # added tokens that, together, only this format's models have
    # Text, unless written with the tokens that the model has for them. By default, all declared.
    markers: tuple[str, ...] = ()
    spelled: tuple[str, ...] = ()  # count however they are written
    control: bool = False  # whether a marker that means nothing where it stands is dropped
    stops: tuple[str, ...] = ()  # end the turn, besides the model's own end-of-sequence token
    answer: Parts = (Slot.BODY,)  # what surrounds the answer, and is no part of it
    before_calls: Parts = ()  # likewise, what leads to a call block

    @property
    def wrappers(self) -> tuple[str, ...]:
        return tuple(markers_in(self.answer + self.before_calls))

    def _default(self, field: str, values: Collection[str]) -> None:
        if not getattr(self, field):
            object.__setattr__(self, field, tuple(dict.fromkeys(values)))


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat(Syntax):
    open: str
    close: str
    label: str = ""  # a word after `open` that is no part of the reasoning
    other_opens: tuple[str, ...] = ()
    other_closes: tuple[str, ...] = ()
    # In a turn of several messages, what begins each. Text up to the next marker is not shown.
    header: str = ""

    def __post_init__(self) -> None:
        self._default("markers", (*self.opens, *self.closes, *self.wrappers))

    @property
    def opens(self) -> tuple[str, ...]:
        return self.open, *self.other_opens

    @property
    def closes(self) -> tuple[str, ...]:
        return self.close, *self.other_closes


@dataclass(frozen=True, kw_only=True)
class CallFormat(Syntax):
    syntax: CallSyntax | None = None  # None in Harmony, where a call is a message
    accepts: tuple[CallSyntax, ...] = ()  # all that is read, in order. By default, `syntax`
    opens: tuple[str, ...] = ()  # the markers that begin a call block. By default, the openers
    bare: str = ""  # a character that begins one, as the first of the content
    # Reads a block that no syntax describes: see `_read_by_hand` in `calls.py`.
    read: Callable[[Any, str], Generator[None, str, str]] | None = None

    def __post_init__(self) -> None:
        if self.syntax and not self.accepts:
            object.__setattr__(self, "accepts", (self.syntax,))
        markers = [marker for syntax in self.accepts for marker in syntax.markers]
        self._default("markers", (*markers, *self.wrappers))
        self._default("opens", [opener for syntax in self.accepts for opener in syntax.openers])
