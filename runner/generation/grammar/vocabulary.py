"""A model's tokens as llguidance takes them. Built from pieces, so the same on both engines."""

from collections.abc import Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from runner.engines.tokenizer import Span, Tokenizer
from runner.engines.vocabulary import SENTINEL


def grammar_vocabulary(tokenizer: Tokenizer, stops: Sequence[int]) -> LLTokenizer:
    source = _Source(tokenizer, stops)
    return LLTokenizer(TokenizerWrapper(source), eos_token=list(stops) or None)


class _Source:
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
