"""What the code above the engines knows of a model's tokens."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, islice
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple, Protocol

from runner.errors import RunnerError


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


def check_draft_vocabulary(path: Path, draft: Tokenizer, model: Tokenizer) -> None:
    """One may have added tokens at its end that the other lacks."""
    small, large = sorted((draft, model), key=lambda tokenizer: tokenizer.vocabulary_size)
    prefix = large.vocabulary_prefix_hashes.get(small.vocabulary_size)
    if small.vocabulary_hash not in (large.vocabulary_hash, prefix):
        pairs = enumerate(zip(draft.pieces, model.pieces, strict=False))
        differences = (f"token {n} is {a!r}, not {b!r}" for n, (a, b) in pairs if a != b)
        sizes = f"{draft.vocabulary_size:,} tokens against {model.vocabulary_size:,}"
        raise RunnerError(
            f"the draft {path} has another vocabulary than the model "
            f"({'; '.join([sizes, *islice(differences, 1)])}): give --draft a smaller model of "
            "the same family"
        )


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
