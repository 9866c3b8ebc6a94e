"""A toy vocabulary, and ways to run one output through both lexers."""

import re
from functools import cache

from parsers import Format, Opening, TextParser, TokenParser, merge

EOS, PAD = "<|eos|>", "<|pad|>"

# Between these, a test's output is written with ordinary tokens, whatever it spells.
_SPELLED = re.compile("«(.*?)»", re.DOTALL)
_SHARED = re.compile(r"<\|(?:open|close|sep|message|role_sep)\|>|｜DSML｜|\]<\]minimax\[>\[")

TOOLS = {
    "ping": {"type": "object"},
    "note": {
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "urgent": {"type": "boolean"},
            "tags": {"type": "array"},
        },
    },
}


class ToyVocabulary:
    """One token for each byte, then `words`, then the added tokens."""

    def __init__(self, control, visible, words=()):
        added = sorted({*control, *visible})
        self.pieces = [bytes([byte]) for byte in range(256)] + [word.encode() for word in words]
        self.markers = {text: len(self.pieces) + place for place, text in enumerate(added)}
        self.pieces += [text.encode() for text in added]
        self.control = frozenset(self.markers[text] for text in control)
        self._marker = re.compile(f"({'|'.join(map(re.escape, reversed(added)))})")

    def encode(self, output):
        tokens = []
        for place, span in enumerate(_SPELLED.split(output)):
            for index, part in enumerate([span] if place % 2 else self._marker.split(span)):
                tokens += [self.markers[part]] if index % 2 else part.encode()
        return tokens

    def is_ordinary(self, token):
        return token < len(self.pieces) - len(self.markers)


@cache
def vocabulary_for(format: Format, *, tokenless=(), words=()):
    """A vocabulary in which each of the format's markers has a token, except `tokenless`."""
    control = {EOS, PAD, *format.stop_markers, *tokens_of(format.control - {*tokenless})}
    return ToyVocabulary(control - {*tokenless}, tokens_of(format.markers - {*tokenless}), words)


def tokens_of(markers):
    """Some families make each marker from a few shared tokens, and ordinary text."""
    return {token for marker in markers for token in _SHARED.findall(marker) or [marker]}


class Harness:
    """One request's parser settings."""

    def __init__(
        self, format, vocabulary, tools=None, opening=Opening.TURN, stops=(EOS,), deltas=False
    ):
        self.vocabulary = vocabulary
        self._settings = (format, tools, opening)
        self._stops = stops
        self.deltas = deltas

    def parser(self, lexer):
        return lexer(
            *self._settings, vocabulary=self.vocabulary, stops=self._stops, deltas=self.deltas
        )

    def by_tokens(self, tokens, cut=False):
        parser = self.parser(TokenParser)
        return merge([e for token in tokens for e in parser.feed(token)] + parser.finish(cut))

    def by_text(self, tokens, cut=False, splits=()):
        """Join the tokens' bytes as far as their flags allow, then split at these offsets."""
        flagged = [
            (byte, self.vocabulary.is_ordinary(token))
            for token in tokens
            for byte in self.vocabulary.pieces[token]
        ]
        parser, events, piece = self.parser(TextParser), [], bytearray()
        for offset, (byte, ordinary) in enumerate(flagged, 1):
            piece.append(byte)
            if offset in splits or offset == len(flagged) or flagged[offset][1] != ordinary:
                events += parser.feed(bytes(piece), ordinary)
                piece.clear()
        return merge(events + parser.finish(cut))

    def every_way(self, tokens, cut=False):
        """The events, which must be the same by token, by byte and in the largest pieces."""
        events = self.by_tokens(tokens, cut)
        assert self.by_text(tokens, cut) == events
        assert self.by_text(tokens, cut, splits=range(2**62)) == events
        return events


def text_of(events, kind):
    return "".join(event.text for event in events if isinstance(event, kind))
