"""Translates llama.cpp's GBNF into llguidance's Lark. This runs in the child of `sandbox`.

llguidance's own converter changes the language: its lexer is greedy and never goes back, so
`ws "\\n"` can never end. Here a grammar with no recursion becomes one regular expression, and in
any other each character is a lexeme. Both match exactly what llama.cpp does.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from runner.generation.grammar.structure import MAX_FIXED_TEXT, MAX_MINIMUM
from runner.prompts.grammar.lark import Gbnf, either, literal, repeated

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


class GbnfError(Exception):
    """The message completes a sentence that begins with the grammar's name."""


class Tokens(NamedTuple):
    """What a grammar may name of a vocabulary."""

    markers: Mapping[str, int]
    size: int


@dataclass
class _Item:
    value: "str | list[list[_Item]]"  # a lexeme in Lark's syntax, a rule's name, or a group
    is_rule: bool = False
    least: int = 1
    most: int | None = 1


_Options = list[list[_Item]]


def translate(text: str, tokens: Tokens) -> Gbnf:
    """Raises GbnfError, and RecursionError for deep nesting."""
    rules = _Parser(text, tokens).rules()
    uses = _reachable(rules)
    _check_lengths({name: rules[name] for name in uses})
    names_tokens = any(
        isinstance(item.value, str) and item.value.startswith("<")
        for name in uses
        for item in _items(rules[name])
    )
    try:
        TopologicalSorter(uses).prepare()
        regular = not names_tokens
    except CycleError:
        regular = False
    names = {name: f"{'GBNF' if regular else 'gbnf'}_{n}" for n, name in enumerate(uses)}
    definitions = {names[name]: _write(rules[name], names) for name in uses}
    return Gbnf(names["root"], definitions, names_tokens)


class _Parser:
    """A rule ends where the next begins, so unlike llama.cpp's it may break a line anywhere."""

    def __init__(self, text: str, tokens: Tokens) -> None:
        self._text, self._tokens = text, tokens
        self._lexemes = (match for match in _LEXEME.finditer(text) if not match["skipped"])
        self._next = next(self._lexemes, None)

    def rules(self) -> dict[str, _Options]:
        rules = {}
        while self._next:
            if not (name := self._next["rule"]):
                raise self._error("a rule, as in `root ::= ...`, should begin")
            self._advance()
            rules[name] = self._options()
        return rules

    def _advance(self) -> None:
        self._next = next(self._lexemes, None)

    def _options(self) -> _Options:
        options: _Options = [[]]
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
        return options

    def _item(self, match: re.Match[str]) -> _Item:
        if match["name"]:
            return _Item(match[0], is_rule=True)
        if match["text"] is not None:
            characters = map(self._character, _CHARACTER.findall(match["text"]))
            return _Item([[_Item(literal(character)) for character in characters]])
        if match["characters"] is not None:
            return _Item(self._character_class(match["characters"]))
        if match["token"]:
            return _Item(self._token_ids(match[0]))
        if match[0] == ".":
            return _Item(_ANY)
        if match[0] != "(":
            unclosed = match[0] in '"['
            raise self._error(f"`{match[0]}` is {'never closed' if unclosed else 'not GBNF'}")
        self._advance()
        group = self._options()
        if not self._next or self._next[0] != ")":
            self._next = match
            raise self._error("`(` is never closed")
        return _Item(group)

    def _repeated(self, item: _Item, count: str) -> _Item:
        low, comma, high = _COUNTS.get(count, count.strip("{}")).partition(",")
        least = int(low)
        most = int(high) if high.strip() else None if comma else least
        if least > MAX_MINIMUM or (most is not None and most < least):
            raise self._error(f"the least count is over the most, or over {MAX_MINIMUM}")
        return _Item([[item]], least=least, most=most)

    def _character(self, written: str) -> str:
        if len(written) == 1:
            return written
        if written[1:] in _ESCAPES:
            return _ESCAPES[written[1:]]
        if len(written) == 2:
            raise self._error(f"`{written}` is no escape")
        if (code := int(written[2:], 16)) > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            raise self._error(f"`{written}` is no character")
        return chr(code)

    def _character_class(self, body: str) -> str:
        negation, ranges = "^" * body.startswith("^"), []
        for first, last in _RANGE.findall(body.removeprefix("^")):
            low, high = ord(self._character(first)), ord(self._character(last or first))
            if low <= high:  # llama.cpp lets any other match nothing
                ranges.append(f"\\x{{{low:x}}}-\\x{{{high:x}}}")
        if not (ranges or negation):
            raise self._error("this class has no character")
        return f"/[{negation}{''.join(ranges)}]/" if ranges else _ANY

    def _token_ids(self, written: str) -> str:
        name, size = written.removeprefix("!"), self._tokens.size
        if listed := _IDS.fullmatch(name):
            bounds = (part.split("-") for part in listed[1].split(","))
            ranges = sorted((int(ends[0]), int(ends[-1])) for ends in bounds)
        elif name in self._tokens.markers:
            ranges = [(self._tokens.markers[name],) * 2]
        else:
            raise self._error("this is not one of the model's markers; for text, use quotes")
        if not all(low <= high < size for low, high in ranges):
            raise self._error(f"ids must ascend, and this model's are 0 to {size - 1}")
        if name != written:
            start, others = 0, []
            for low, high in [*ranges, (size, size)]:
                others += [(start, low - 1)] * (start < low)
                start = max(start, high + 1)
            ranges = others
        return f"<[{','.join(f'{low}-{high}' for low, high in ranges)}]>"

    def _error(self, problem: str) -> GbnfError:
        assert self._next
        line = self._text.count("\n", 0, self._next.start()) + 1
        return GbnfError(f"has an error in line {line}, at {self._next[0]!r:.60}: {problem}.")


def _items(options: _Options) -> Iterator[_Item]:
    for option in options:
        for item in option:
            yield item
            if not isinstance(item.value, str):
                yield from _items(item.value)


def _reachable(rules: Mapping[str, _Options]) -> dict[str, list[str]]:
    """The root and the rules that it leads to, each with those that it names."""
    uses: dict[str, list[str]] = {}
    waiting = ["root"]
    for name in waiting:  # which grows meanwhile
        if name not in rules:
            raise GbnfError(f"has no rule `{name:.60}`. Define it, as in `{name:.60} ::= ...`.")
        if name not in uses:
            uses[name] = [str(item.value) for item in _items(rules[name]) if item.is_rule]
            waiting += uses[name]
    return uses


def _check_lengths(rules: Mapping[str, _Options]) -> None:
    """llguidance computes a run of forced text in one call, on the engine's thread."""
    lengths = dict.fromkeys(rules, math.inf)

    def shortest(options: _Options) -> float:
        return min(sum(map(of_item, option)) for option in options)

    def of_item(item: _Item) -> float:
        if isinstance(item.value, str):
            return lengths[item.value] if item.is_rule else 1
        return item.least and item.least * shortest(item.value)

    before = None
    while lengths != before:
        before = dict(lengths)
        for name in reversed(list(rules)):
            lengths[name] = shortest(rules[name])
    for name, options in rules.items():
        if lengths[name] == math.inf:
            raise GbnfError(f"has a rule that can never end, `{name:.60}`. Repeat with + instead.")
        groups = (item.value for item in _items(options) if not isinstance(item.value, str))
        if max(shortest([o]) for group in (options, *groups) for o in group) > MAX_FIXED_TEXT:
            raise GbnfError(
                f"requires more than {MAX_FIXED_TEXT} characters in the rule `{name:.60}`, or "
                "a rule there never ends. Require less."
            )


def _write(options: _Options, names: Mapping[str, str]) -> str:
    def written(item: _Item) -> str:
        if isinstance(item.value, str):
            return names[item.value] if item.is_rule else item.value
        group = _write(item.value, names)
        return group if item.least == item.most == 1 else repeated(group, item.least, item.most)

    parts = [" ".join(map(written, option)).strip() or '""' for option in options]
    return parts[0] if len(parts) == 1 else either(parts)
