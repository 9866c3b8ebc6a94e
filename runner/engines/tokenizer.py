"""What the code above the engines knows of a model's tokens."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from os.path import commonprefix
from typing import NamedTuple, Protocol


class Span(NamedTuple):
    """Part of a prompt. A `literal` span gets ordinary tokens even if it spells a marker."""

    text: str
    literal: bool = False


class Tokenizer(Protocol):
    """Safe to use from any thread."""

    @property
    def pieces(self) -> Sequence[bytes]:
        """Each token's bytes, by id, markers included. Padding tokens are empty or left off."""

    @property
    def markers(self) -> Mapping[str, int]:
        """Every added token, special or not, by its text."""

    @property
    def control(self) -> frozenset[int]:
        """The markers that are special: never text for a client."""

    @property
    def vocabulary_hash(self) -> str:
        """The same on both engines for one model."""

    @property
    def vocabulary_size(self) -> int:
        """Without the padding at its end."""

    @property
    def vocabulary_prefix_hashes(self) -> Mapping[int, str]:
        """By size, the hash that the vocabulary would have without some of its last tokens."""

    def encode(self, spans: Sequence[Span]) -> list[int]:
        """Tokenize the spans as one text, adding no BOS or EOS."""

    def frame(self, tokens: Sequence[int]) -> list[int]:
        """Add what the model expects around raw text, such as BOS, or CLS and SEP."""


def marker_pattern(markers: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest marker, as group 1, so `split` gives text and markers in turn."""
    ordered = sorted(markers)
    return re.compile(f"({_trie(ordered) if ordered else '(?!)'})")


def _trie(ordered: list[str]) -> str:
    """Share prefixes: a flat choice among thousands of markers is slow at every `<`."""
    shared = commonprefix(ordered)  # noqa: RUF071 (these are not paths)
    rests = [text[len(shared) :] for text in ordered if text != shared]
    if not rests:
        return re.escape(shared)
    branches = "|".join(_trie(list(group)) for _, group in groupby(rests, lambda rest: rest[0]))
    return f"{re.escape(shared)}(?:{branches}){'?' if len(rests) < len(ordered) else ''}"
