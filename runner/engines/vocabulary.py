"""The part of tokenizing that both engines share, so that they give the same tokens."""

import hashlib
import re
import sys
import threading
from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Container, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from cachetools import LRUCache, cached

from runner.engines.tokenizer import Span, marker_pattern

# Converters and llama.cpp disagree with Hugging Face on which <|...|> tokens are special.
SPECIAL_FORM = re.compile(r"<[|｜].*>|<.*[|｜]>")
# Merges with nothing, so it can take the space that SentencePiece puts before a text.
SENTINEL = "\x01"
WORDPIECE_KEY = "tutti.wordpiece"  # in a GGUF: tokenizer.json without the vocabulary
WHITE_SPACE = " \t\n\r\v\f"
PREFIX_HASHES = 1024  # two conversions of one model may differ in their last added tokens
CACHE_BYTES, ENTRY_BYTES = 32 * 2**20, 400
# What converters and llama.cpp put where Hugging Face has no token.
PADDING = re.compile(r"\[(?:PAD|EMPTY_)\d+\]")
BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write the bytes that are not visible in Latin-1 as U+0100 onwards.
INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = {0x100 + place: byte for place, byte in enumerate(INVISIBLE_BYTES)}


class Added(NamedTuple):
    """A token that is matched by its text, before the rest is split."""

    special: bool
    strips_left: bool = False
    strips_right: bool = False


class Encoded(NamedTuple):
    tokens: Sequence[int]
    size: int  # in bytes, with the text that the cache keeps as its key


def is_marker(text: str) -> bool:
    """Added runs of white space and single characters are only a way to write plain text."""
    return len(text) > 1 and bool(text.replace("▁", " ").strip())


class Vocabulary(ABC):
    """A `Tokenizer` that finds markers itself, and leaves the text between them to an engine."""

    _always_matched: Collection[str] = ()  # markers that `_native` matches without being asked

    def __init__(self, texts: Sequence[str], added: dict[int, Added]) -> None:
        self.pieces = _pieces(texts, added)
        self.markers = {texts[i]: i for i in added if self.pieces[i] and is_marker(texts[i])}
        self.control = frozenset(
            i
            for text, i in self.markers.items()
            if added[i].special or SPECIAL_FORM.fullmatch(text)
        )
        self.vocabulary_size = next(n for n in range(len(texts), 0, -1) if self.pieces[n - 1])
        self.vocabulary_prefix_hashes = _hashes(self.pieces[: self.vocabulary_size])
        self.vocabulary_hash = self.vocabulary_prefix_hashes.pop(self.vocabulary_size)
        self._added = {i: added[i] for i in self.markers.values()}
        self._pattern = marker_pattern(self.markers)
        # Text must not become a padding token either, which llama.cpp would match by its name.
        self._reserved = {i: texts[i] for i in added if is_marker(texts[i])}
        self._reserved_pattern = marker_pattern(self._reserved.values())

        # Each turn of a chat sends all the earlier ones again.
        cache: LRUCache[object, Encoded] = LRUCache(CACHE_BYTES, lambda encoded: encoded.size)
        self._encode_cached = cached(cache, lock=threading.Lock())(self._encode)

        word = self._native("a")
        self._sentinel = self._native(SENTINEL) if self._bytes(word).startswith(b" ") else []
        marker = next(iter(self.markers), "")
        self._space_after_marker = self._native(marker + "a", special=True)[-len(word) :] == word
        framed = self._native("a", framed=True)
        start = framed.index(word[0])
        self._prefix, self._suffix = framed[:start], framed[start + len(word) :]

    @abstractmethod
    def _native(self, text: str, *, special: bool = False, framed: bool = False) -> list[int]:
        """The engine's own tokens. It must match markers if `special`, and may do so anyway."""

    def encode(self, spans: Sequence[Span]) -> list[int]:
        tokens: list[int] = []
        before = None
        for text, after in self._runs(spans):
            if before is not None and self._added[before].strips_right:
                text = text.lstrip(WHITE_SPACE)
            if after is not None and self._added[after].strips_left:
                text = text.rstrip(WHITE_SPACE)
            if text:
                tokens += self._encode_cached(
                    text, before is None or self._space_after_marker
                ).tokens
            if after is not None:
                tokens.append(after)
            before = after
        return tokens

    def frame(self, tokens: Sequence[int]) -> list[int]:
        written = list(tokens[: len(self._prefix)]) == self._prefix
        return [*([] if written else self._prefix), *tokens, *self._suffix]

    def _runs(self, spans: Sequence[Span]) -> Iterator[tuple[str, int | None]]:
        """Each stretch of ordinary text, with the marker that ends it."""
        run: list[str] = []
        for literal, group in groupby((s for s in spans if s.text), lambda span: span.literal):
            text = "".join(span.text for span in group)
            first, *rest = [text] if literal else self._pattern.split(text)
            run.append(first)
            for marker, following in zip(rest[::2], rest[1::2], strict=True):
                yield "".join(run), self.markers[marker]
                run = [following]
        yield "".join(run), None

    def _encode(self, text: str, at_start: bool) -> Encoded:
        tokens = array("i", self._ordinary(text, at_start))
        return Encoded(tokens, sys.getsizeof(text) + sys.getsizeof(tokens) + ENTRY_BYTES)

    def _ordinary(self, text: str, at_start: bool) -> list[int]:
        if not self._reserved_pattern.search(text):
            return self._part(text, at_start)
        tokens: list[int] = []
        for part in self._cut_markers(text):
            for token in self._part(part, at_start and not tokens):
                # Merges can arrive at a marker too, where it is also in the base vocabulary.
                if (marker := self._reserved.get(token)) and marker in part:
                    tokens += [t for character in marker for t in self._part(character, False)]
                else:
                    tokens.append(token)
        return tokens

    def _cut_markers(self, text: str) -> Iterator[str]:
        """Cut each marker that the engine would match, where a word ends and so a token would."""
        start = 0
        for match in self._reserved_pattern.finditer(text):
            if match[0] in self._always_matched:
                word_end = re.search(r"[^\W\d_](?=[\W_])", match[0])
                cut = match.start() + (word_end.end() if word_end else len(match[0]) // 2)
                yield text[start:cut]
                start = cut
        yield text[start:]

    def _part(self, text: str, at_start: bool) -> list[int]:
        if at_start or not self._sentinel:
            return self._native(text)
        return self._native(SENTINEL + text)[len(self._sentinel) :]

    def _bytes(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self.pieces[token] for token in tokens)


def _hashes(pieces: Sequence[bytes]) -> dict[int, str]:
    """The hashes of the whole and of its longest prefixes, by size. Old nodes send the same."""
    first = max(1, len(pieces) - PREFIX_HASHES)
    digest, pending, hashes = hashlib.sha256(), b"", {}
    parts = [b"\0".join(pieces[:first]), *(b"\0" + piece for piece in pieces[first:])]
    for size, part in enumerate(parts, first):
        # Spaces are left out because converters rewrite them in added and WordPiece tokens.
        pending += part.replace("▁".encode(), b"").replace(b" ", b"")
        digest.update(kept := pending.rstrip(b"\0"))  # padding counts only if a token follows it
        pending = pending[len(kept) :]
        hashes[size] = digest.hexdigest()[:16]
    return hashes


def _pieces(texts: Sequence[str], added: Container[int]) -> list[bytes]:
    """The bytes that each token stands for."""
    starts = [text[:1] for text in texts]
    decode = _sentencepiece if starts.count("▁") > starts.count("Ġ") else _byte_level

    def piece(token: int, text: str) -> bytes:
        if PADDING.fullmatch(text):
            return b""
        return text.encode() if token in added and text.strip("▁") else decode(text)

    return [piece(token, text) for token, text in enumerate(texts)]


def _byte_level(text: str) -> bytes:
    try:
        return text.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return text.encode()


def _sentencepiece(text: str) -> bytes:
    byte = BYTE.fullmatch(text)
    return bytes.fromhex(byte[1]) if byte else text.replace("▁", " ").encode()
