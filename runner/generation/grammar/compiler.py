"""Compiles grammars for one model's vocabulary, and caches them, as agents repeat their tools."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from runner.engines.tokenizer import Span, Tokenizer, marker_pattern
from runner.engines.vocabulary import SENTINEL
from runner.generation.grammar.matcher import Matcher, check
from runner.generation.grammar.schemas import LIMITS, numbered_source
from runner.prompts.grammar import Key, Rule
from runner.prompts.grammar.lark import Lark

_CACHE_SIZE = 32


class Compiler:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[int]) -> None:
        adapter = TokenizerWrapper(_TokenizerAdapter(tokenizer, stops))
        self.vocabulary = LLTokenizer(adapter, eos_token=list(stops) or None)
        self.compile = lru_cache(_CACHE_SIZE)(self._compile)
        self._markers = tokenizer.markers
        self._marker = marker_pattern(tokenizer.markers)

    def tokenize(self, output: bytes) -> list[int]:
        """Tokenize a piece of output, giving each marker its token."""
        tokens = []
        for index, part in enumerate(self._marker.split(output.decode(errors="surrogateescape"))):
            if index % 2:
                tokens.append(self._markers[part])
            elif part:
                tokens += self.vocabulary.tokenize_bytes(part.encode(errors="surrogateescape"))
        return tokens

    def _compile(self, source: str) -> LLMatcher:
        """llguidance releases the GIL meanwhile, so decoding goes on."""
        return check(LLMatcher(self.vocabulary, source, log_level=0, limits=LIMITS))


class CompiledGrammar:
    """Several rules, compiled as one grammar."""

    def __init__(self, compiler: Compiler, lark: Lark, rules: Mapping[Key, Rule]) -> None:
        self.rules = rules
        self._compiler = compiler
        self._prefixes = {key: f"{number};" for number, key in enumerate(rules)}
        if rules:
            self._compiled = compiler.compile(numbered_source(lark, rules))

    def enter(self, key: Key, written: bytes = b"") -> Matcher | None:
        """A matcher for a rule, unless there is none or `written` is not how it begins."""
        if key not in self.rules:
            return None
        compiler = self._compiler
        matcher = Matcher(self._compiled, compiler.vocabulary)
        tokens = compiler.vocabulary.tokenize_str(self._prefixes[key]) + compiler.tokenize(written)
        return matcher if matcher.try_consume(tokens) else None

    def matches(self, key: Key, text: str) -> bool:
        """Whether all of `text`, in which a marker is only text, satisfies a rule."""
        matcher, vocabulary = self.enter(key), self._compiler.vocabulary
        tokens = vocabulary.tokenize_str(text.strip())
        return bool(matcher and matcher.try_consume(tokens) and matcher.accepting)


class _TokenizerAdapter:
    """A tokenizer as llguidance takes it. Built from pieces, so the same on both engines."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = stops[0] if stops else None
        # No text in a grammar matches a special token, so a marker cannot turn up in a string.
        special = set(tokenizer.markers.values())
        special.update(token for token, piece in enumerate(tokenizer.pieces) if not piece)
        self.special_token_ids = sorted(special)
        self.tokens = [piece or b"<unused>" for piece in tokenizer.pieces]
        self._by_byte = {
            piece[0]: token
            for token, piece in enumerate(self.tokens)
            if len(piece) == 1 and token not in special
        }
        self._lead = len(tokenizer.encode([Span(SENTINEL, literal=True)]))

    def __call__(self, text: str | bytes) -> list[int]:
        """Tokenize text that goes on from other text, to exactly its bytes."""
        text = text if isinstance(text, str) else text.decode()
        data = text.encode()
        for before, skipped in (("", 0), (SENTINEL, self._lead)):
            tokens = self._tokenizer.encode([Span(before + text, literal=True)])[skipped:]
            if b"".join([self.tokens[token] for token in tokens]) == data:
                return tokens
        # The tokenizer normalises this text.
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]
