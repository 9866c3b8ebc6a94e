"""A rendered prompt, as text and as tokens."""

import re
from dataclasses import dataclass, replace

from parsers.events import Opening
from runner.engines.interface import MediaSpan
from runner.engines.tokenizer import Span, Tokenizer
from runner.errors import PromptTooLong

# JSON escapes in schemas and arguments can give these, and no tokenizer takes them.
SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Prompt:
    text: str  # with `<image>` for each image
    tokens: list[int]
    opening: Opening
    # Ascending token counts at which later prompts are likely to branch off: the end of the
    # instructions and tools, of the last image, and of what the next turn will render the same way.
    checkpoints: tuple[int, ...] = ()
    media: tuple[MediaSpan, ...] = ()


@dataclass(frozen=True)
class PromptText:
    """A prompt before it is tokenized. Each span that is not literal is exactly one marker."""

    spans: list[Span]
    opening: Opening
    checkpoints: tuple[int, ...]  # as character counts


class PromptBuilder:
    """Tokenizes the text between images, and raises PromptTooLong once `limit` is passed."""

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer = tokenizer
        self._limit = limit
        self._pending: list[tuple[Span, int]] = []
        self._text: list[str] = []
        self._tokens: list[int] = []
        self._media: list[MediaSpan] = []
        self._marker_ends: list[tuple[int, int]] = []  # in characters and in tokens
        self._last_image_end = 0

    def add_text(self, span: Span, end: int) -> None:
        """`end` is where the span ends in the `PromptText`."""
        text = SURROGATE.sub("\ufffd", span.text)
        self._pending.append((Span(text, span.literal), end))
        self._text.append(text)

    def add_tokens(self, tokens: list[int]) -> None:
        self._flush()
        pieces = self._tokenizer.pieces
        self._text.append(b"".join(pieces[token] for token in tokens).decode(errors="replace"))
        self._extend(tokens)

    def add_image(self, tokens: list[int], spans: list[MediaSpan]) -> None:
        self._flush()
        start = len(self._tokens)
        self._media += [replace(s, start=start + s.start, end=start + s.end) for s in spans]
        self._text.append("<image>")
        self._extend(tokens)
        self._last_image_end = len(self._tokens)

    def finish(self, rendered: PromptText) -> Prompt:
        self._flush()
        # Tokens never merge across a marker, so a checkpoint moves back to the end of one.
        ends = [end for end in self._marker_ends if end[1] < len(self._tokens)]
        counts = {self._last_image_end} | {
            max((count for offset, count in ends if offset <= wanted), default=0)
            for wanted in rendered.checkpoints
        }
        checkpoints = tuple(sorted(counts - {0, len(self._tokens)}))
        text = "".join(self._text)
        return Prompt(text, self._tokens, rendered.opening, checkpoints, tuple(self._media))

    def _flush(self) -> None:
        count, markers = len(self._tokens), self._tokenizer.markers
        self._extend(self._tokenizer.encode([span for span, _ in self._pending]))
        for (text, literal), end in self._pending:
            if not literal and text in markers:
                count = self._tokens.index(markers[text], count) + 1
                self._marker_ends.append((end, count))
        self._pending.clear()

    def _extend(self, tokens: list[int]) -> None:
        self._tokens += tokens
        if len(self._tokens) > self._limit:
            raise PromptTooLong(len(self._tokens), self._limit)
