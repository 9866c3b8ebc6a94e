"""Finds markers in text that arrives in pieces."""

import re
from collections.abc import Callable
from functools import lru_cache


class Scanner:
    """Passes on text and markers, holding back only what may still become a marker."""

    def __init__(
        self,
        markers: frozenset[str],
        on_text: Callable[[str], None],
        on_marker: Callable[[str], None],
    ) -> None:
        self._starts, self._prefixes = _index(markers)
        self._markers = markers
        self._on_text = on_text
        self._on_marker = on_marker
        self.held = ""

    def feed(self, piece: str) -> None:
        text = self.held + piece
        if text in self._prefixes:
            self.held = text
        elif text in self._markers:
            self.held = ""
            self._on_marker(text)
        elif self._starts.search(text):
            self._scan(text, final=False)
        elif text:
            self._on_text(text)

    def flush(self) -> None:
        if self.held:
            self._scan(self.held, final=True)

    def _scan(self, text: str, *, final: bool) -> None:
        sent = position = 0
        limit = len(text)
        while found := self._starts.search(text, position):
            start = found.start()
            end, undecided = self._longest(text, start)
            if undecided and not final:
                limit = start
                break
            if end > start:
                if start > sent:
                    self._on_text(text[sent:start])
                self._on_marker(text[start:end])
                sent = end
            position = max(end, start + 1)
        self.held = text[limit:]
        if limit > sent:
            self._on_text(text[sent:limit])

    def _longest(self, text: str, start: int) -> tuple[int, bool]:
        """Where the longest marker at `start` ends, and whether more text could change that."""
        longest = start
        for end in range(start + 1, len(text) + 1):
            candidate = text[start:end]
            if candidate in self._markers:
                longest = end
            if candidate not in self._prefixes:
                return longest, False
        return longest, True


@lru_cache(maxsize=64)  # some vocabularies have thousands of control tokens
def _index(markers: frozenset[str]) -> tuple[re.Pattern[str], set[str]]:
    starts = "".join({re.escape(marker[:1]) for marker in markers})
    prefixes = {marker[:end] for marker in markers for end in range(1, len(marker))}
    return re.compile(f"[{starts}]" if starts else "(?!)"), prefixes
