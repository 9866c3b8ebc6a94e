"""Parses llama.cpp's GBNF into rules, whose characters and tokens are in Lark's syntax."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from runner.generation.grammar.structure import MAX_MINIMUM
from runner.prompts.grammar.lark import literal

_LEXEME = re.compile(
    r"""(?P<skipped>[\s\ufeff]+|\#[^\r\n]*)
    | (?P<rule>[\w-]+)[ \t]*::=
    | (?P<name>[\w-]+)
    | "(?P<text>(?:[^"\\]|\\.)*+)"
    | \[(?P<characters>(?:[^]\\]|\\.)*+)]
    | (?P<token><[^>\s]+>|!<[^>\s]+>)
    | (?P<count>[*+?]|\{\s*[0-9]{1,9}\s*(?:,\s*[0-9]{0,9}\s*)?})
    | (?P<sign>[.|()])
    | (?P<stray>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_RANGE = re.compile(f"({_CHARACTER.pattern})(?:-({_CHARACTER.pattern}))?", re.DOTALL)
_IDS = re.compile(r"<\[([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*)]>")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"} | {sign: sign for sign in '\\"[]-'}
_COUNTS = {"*": "0,", "+": "1,", "?": "0,1"}
_ANY = "/(?s:.)/"
_UNICODE = ((0, 0xD7FF), (0xE000, 0x10FFFF))


class GbnfError(Exception):
    """The message completes a sentence that begins with the grammar's name."""


class Tokens(NamedTuple):
    """What a grammar may name of a vocabulary."""

    markers: Mapping[str, int]
    size: int
    stops: tuple[int, ...]


@dataclass
class Item:
    value: "str | list[list[Item]]"  # a lexeme in Lark's syntax, a rule's name, or a group
    is_rule: bool = False
    least: int = 1
    most: int | None = 1
    # For all tokens but some markers, or a run of those: the same, with ordinary ones as text.
    as_text: "list[list[Item]] | None" = None

    @property
    def is_token(self) -> bool:
        return isinstance(self.value, str) and self.value.startswith("<")

    @property
    def is_repeated(self) -> bool:
        return not self.least == self.most == 1


Options = list[list[Item]]


class Parser:
    """A rule ends where the next begins, so unlike llama.cpp's it may break a line anywhere."""

    def __init__(self, text: str, tokens: Tokens) -> None:
        self._text, self._tokens = text, tokens
        self._lexemes = (match for match in _LEXEME.finditer(text) if not match["skipped"])
        self._next = next(self._lexemes, None)

    def rules(self) -> dict[str, Options]:
        rules = {}
        while self._next:
            if not (name := self._next["rule"]):
                raise self._error("a rule, as in `root ::= ...`, should begin")
            self._advance()
            rules[name] = self._options()
        return rules

    def _advance(self) -> None:
        self._next = next(self._lexemes, None)

    def _options(self) -> Options:
        options: Options = [[]]
        while (match := self._next) and not match["rule"] and match[0] != ")":
            if match[0] == "|":
                options.append([])
            elif not match["count"]:
                options[-1].append(self._item(match))
            elif options[-1]:
                options[-1][-1] = self._repeated(options[-1][-1], match[0])
            else:
                raise self._error("nothing comes before this repetition")
            self._advance()
        for option in options:
            for item, following in zip_longest(option, option[1:]):
                # A token that a range matches is never also read as the text that follows.
                if item.as_text and item.is_repeated and not (following and following.is_token):
                    item.value = item.as_text
        return options

    def _item(self, match: re.Match[str]) -> Item:
        if match["name"]:
            return Item(match[0], is_rule=True)
        if match["text"] is not None:
            characters = map(self._character, _CHARACTER.findall(match["text"]))
            return Item([[Item(literal(character)) for character in characters]])
        if match["characters"] is not None:
            return Item(self._character_class(match["characters"]))
        if match["token"]:
            return self._token(match[0])
        if match[0] == ".":
            return Item(_ANY)
        if match[0] != "(":
            unclosed = match[0] in '"['
            raise self._error(f"`{match[0]}` is {'never closed' if unclosed else 'not GBNF'}")
        self._advance()
        group = self._options()
        if not self._next or self._next[0] != ")":
            self._next = match
            raise self._error("`(` is never closed")
        return Item(group)

    def _repeated(self, item: Item, count: str) -> Item:
        low, comma, high = _COUNTS.get(count, count.strip("{}")).partition(",")
        least = int(low)
        most = int(high) if high.strip() else None if comma else least
        if least > MAX_MINIMUM or (most is not None and most < least):
            raise self._error(f"the least count is over the most, or over {MAX_MINIMUM}")
        is_run = item.is_token and least <= 1 and most is None
        return Item([[item]], least=least, most=most, as_text=item.as_text if is_run else None)

    def _code_point(self, written: str) -> int:
        if len(written) == 1:
            return ord(written)
        if written[1:] in _ESCAPES:
            return ord(_ESCAPES[written[1:]])
        if len(written) == 2:
            raise self._error(f"`{written}` is no escape")
        return int(written[2:], 16)

    def _character(self, written: str) -> str:
        code = self._code_point(written)
        if not any(low <= code <= high for low, high in _UNICODE):
            raise self._error(f"`{written}` is no character")
        return chr(code)

    def _character_class(self, body: str) -> str:
        negation, ranges = "^" * body.startswith("^"), []
        for first, last in _RANGE.findall(body.removeprefix("^")):
            for least, most in _UNICODE:
                low = max(self._code_point(first), least)
                high = min(self._code_point(last or first), most)
                if low <= high:  # llama.cpp lets any other match nothing
                    ranges.append(f"\\x{{{low:x}}}-\\x{{{high:x}}}")
        if not (ranges or negation):
            raise self._error("this class has no character")
        return f"/[{negation}{''.join(ranges)}]/" if ranges else _ANY

    def _token(self, written: str) -> Item:
        markers, size, stops = self._tokens
        name = written.removeprefix("!")
        if listed := _IDS.fullmatch(name):
            bounds = (part.split("-") for part in listed[1].split(","))
            ranges = [(int(ends[0]), int(ends[-1])) for ends in bounds]
        elif name in markers:
            ranges = [(markers[name],) * 2]
        else:
            raise self._error("this is not one of the model's markers; for text, use quotes")
        if not all(low <= high < size for low, high in ranges):
            raise self._error(f"ids must ascend, and this model's are 0 to {size - 1}")
        if name == written:
            return Item(_token_ranges(ranges))
        # A stop token would end the reply in the middle of its grammar.
        barred = [*ranges, *((stop, stop) for stop in stops)]
        if not (allowed := _complement(barred, size)):
            raise self._error("this allows no token")
        item = Item(_token_ranges(allowed))
        ordinary = _complement(((id, id) for id in markers.values()), size)
        if not any(low <= end and start <= high for low, high in ranges for start, end in ordinary):
            others = _complement([*barred, *ordinary], size)
            item.as_text = [[Item(_ANY)], *[[Item(_token_ranges(others))]] * bool(others)]
        return item

    def _error(self, problem: str) -> GbnfError:
        assert self._next
        line = self._text.count("\n", 0, self._next.start()) + 1
        return GbnfError(f"has an error in line {line}, at {self._next[0]!r:.60}: {problem}.")


def _complement(ranges: Iterable[tuple[int, int]], size: int) -> list[tuple[int, int]]:
    start, others = 0, []
    for low, high in [*sorted(ranges), (size, size)]:
        others += [(start, low - 1)] * (start < low)
        start = max(start, high + 1)
    return others


def _token_ranges(ranges: Iterable[tuple[int, int]]) -> str:
    return f"<[{','.join(f'{low}-{high}' for low, high in sorted(ranges))}]>"
