"""Translates llama.cpp's GBNF into llguidance's Lark. This runs in the child of `sandbox`.

llguidance's own converter changes the language: its lexer is greedy and never goes back, so
`ws "\\n"` can never end. Here a grammar with no recursion becomes one regular expression, and in
any other each character is a lexeme. Both match exactly what llama.cpp does.
"""

import math
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from runner.generation.grammar.gbnf_parser import GbnfError, Item, Options, Parser, Tokens
from runner.generation.grammar.structure import MAX_FIXED_TEXT
from runner.prompts.grammar.lark import Gbnf, either, repeated


def translate(text: str, tokens: Tokens) -> Gbnf:
    """Raises GbnfError, and RecursionError for deep nesting."""
    rules = Parser(text, tokens).rules()
    uses = _reachable(rules)
    rules = {name: rules[name] for name in uses}
    _check_lengths(rules)
    names_tokens = any(item.is_token for name in uses for item in _items(rules[name]))
    try:
        TopologicalSorter(uses).prepare()
        regular = not names_tokens
    except CycleError:
        regular = False
    writer = _Writer(rules, regular)
    return Gbnf(writer.names["root"], writer.definitions, names_tokens)


def _items(options: Options) -> Iterator[Item]:
    for option in options:
        for item in option:
            yield item
            if not isinstance(item.value, str):
                yield from _items(item.value)


def _reachable(rules: Mapping[str, Options]) -> dict[str, list[str]]:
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


def _check_lengths(rules: Mapping[str, Options]) -> None:
    """llguidance computes a run of forced text in one call, on the engine's thread."""
    lengths = dict.fromkeys(rules, math.inf)

    def shortest(options: Options) -> float:
        return min(sum(map(of_item, option)) for option in options)

    def of_item(item: Item) -> float:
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


class _Writer:
    """In Lark, a name in capitals is a terminal, which the lexer matches as a whole."""

    def __init__(self, rules: Mapping[str, Options], regular: bool) -> None:
        self._characters: set[str] = set()  # the rules that match a single character
        while found := [
            name
            for name in rules.keys() - self._characters
            if all(map(self._is_character, rules[name]))
        ]:
            self._characters.update(found)
        self.names = {
            name: _name(number, regular or name in self._characters)
            for number, name in enumerate(rules)
        }
        self.definitions = dict.fromkeys(self.names.values(), "")
        for name, options in rules.items():
            self.definitions[self.names[name]] = self._options(options, self.names[name].isupper())

    def _is_character(self, option: list[Item]) -> bool:
        if len(option) != 1 or (item := option[0]).is_repeated:
            return False
        if not isinstance(item.value, str):
            return all(map(self._is_character, item.value))
        return item.value in self._characters if item.is_rule else not item.is_token

    def _define(self, body: str, terminal: bool) -> str:
        self.definitions[name := _name(len(self.definitions), terminal)] = body
        return name

    def _options(self, options: Options, terminal: bool) -> str:
        parts = []
        # With a lexeme for each letter, a mask on a real vocabulary passes llguidance's limits.
        if not terminal and len(characters := list(filter(self._is_character, options))) > 1:
            parts.append(self._define(self._options(characters, True), True))
            options = [option for option in options if not self._is_character(option)]
        for option in options:
            parts.append(" ".join(self._item(item, terminal) for item in option).strip() or '""')
        return parts[0] if len(parts) == 1 else either(parts)

    def _item(self, item: Item, terminal: bool) -> str:
        if isinstance(item.value, str):
            return self.names[item.value] if item.is_rule else item.value
        group = self._options(item.value, terminal)
        if "(" in group:  # llguidance limits the depth of parentheses, but not that of names
            group = self._define(group, terminal)
        return repeated(group, item.least, item.most) if item.is_repeated else group


def _name(number: int, terminal: bool) -> str:
    return f"{'GBNF' if terminal else 'gbnf'}_{number}"
