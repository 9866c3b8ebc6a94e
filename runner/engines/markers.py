"""Finding a vocabulary's markers in text."""

import re
from collections.abc import Iterable
from itertools import groupby
from os.path import commonprefix


def marker_pattern(markers: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest marker, as group 1, so `split` gives text and markers in turn."""
    ordered = sorted(markers)
    return re.compile(f"({_tree(ordered) if ordered else '(?!)'})")


def _tree(ordered: list[str]) -> str:
    """Share prefixes: a flat choice among thousands of markers is slow at every `<`."""
    shared = commonprefix(ordered)  # noqa: RUF071 (these are not paths)
    rests = [text[len(shared) :] for text in ordered if text != shared]
    if not rests:
        return re.escape(shared)
    branches = "|".join(_tree(list(group)) for _, group in groupby(rests, lambda rest: rest[0]))
    return f"{re.escape(shared)}(?:{branches}){'?' if len(rests) < len(ordered) else ''}"
