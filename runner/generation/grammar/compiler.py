"""Compiles a request's rules for one model, and keeps the latest: agents repeat their tools."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits

from runner.engines.markers import marker_pattern
from runner.engines.tokenizer import Tokenizer
from runner.generation.grammar.matcher import Matcher, check
from runner.generation.grammar.vocabulary import grammar_vocabulary
from runner.prompts.framing.frame import Key, Rule
from runner.prompts.framing.lark import Lark, Schema, either

LIMITS = LLParserLimits(max_items_in_row=10_000, initial_lexer_fuel=4_000_000, verbose_errors=False)
_KEPT = 16


class Compiler:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[int]) -> None:
        self.vocabulary = grammar_vocabulary(tokenizer, stops)
        self.compile = lru_cache(_KEPT)(self._compile)
        self._markers = tokenizer.markers
        self._marker = marker_pattern(tokenizer.markers)

    def tokenize(self, output: bytes) -> list[int]:
        """The tokens of a piece of output, in which markers are markers."""
        tokens = []
        for index, part in enumerate(self._marker.split(output.decode(errors="surrogateescape"))):
            if index % 2:
                tokens.append(self._markers[part])
            elif part:
                tokens += self.vocabulary.tokenize_bytes(part.encode(errors="surrogateescape"))
        return tokens

    def satisfies(self, text: str, schema: Schema) -> bool:
        grammar = Lark({})
        matcher = Matcher(self.compile(grammar.source(grammar.free_json(schema))), self.vocabulary)
        return matcher.offer(self.vocabulary.tokenize_str(text.strip())) and matcher.whole

    def _compile(self, source: str) -> LLMatcher:
        """llguidance releases the GIL meanwhile, so decoding goes on."""
        return check(LLMatcher(self.vocabulary, source, log_level=0, limits=LIMITS))


class Grammar:
    """All of a request's rules, compiled as one: each is entered by a number of its own."""

    def __init__(self, compiler: Compiler, grammar: Lark, rules: Mapping[Key, Rule]) -> None:
        self.rules = rules
        self._compiler = compiler
        self._entries = {key: f"{number};" for number, key in enumerate(rules)}
        if rules:
            start = either(f'"{self._entries[key]}" {rule.body}' for key, rule in rules.items())
            self._compiled = compiler.compile(grammar.source(start))

    def enter(self, key: Key, written: bytes = b"") -> Matcher | None:
        """A matcher for a rule, unless there is none or `written` is not how it begins."""
        if key not in self.rules:
            return None
        compiler = self._compiler
        matcher = Matcher(self._compiled, compiler.vocabulary)
        tokens = compiler.vocabulary.tokenize_str(self._entries[key]) + compiler.tokenize(written)
        return matcher if matcher.offer(tokens) else None
