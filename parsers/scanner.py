"""Finds markers in bytes that arrive in pieces."""

import re
from collections.abc import Callable
from functools import lru_cache


class Scanner:
    """Passes on text and markers, holding back only what may still become a marker."""

    def __init__(
        self,
        markers: frozenset[str],
        on_text: Callable[[bytes], None],
        on_marker: Callable[[str], None],
    ) -> None:
        self._starts, self._prefixes, self._markers = _index(markers)
        self._on_text = on_text
        self._on_marker = on_marker
        self._held = b""

    def feed(self, piece: bytes) -> None:
        self._scan(self._held + piece, final=False)

    def flush(self) -> None:
        if self._held:
            self._scan(self._held, final=True)

    def _scan(self, data: bytes, *, final: bool) -> None:
        sent = position = 0
        limit = len(data)
        while found := self._starts.search(data, position):
            start = found.start()
            end, undecided = self._longest(data, start)
            if undecided and not final:
                limit = start
                break
            if end > start:
                if start > sent:
                    self._on_text(data[sent:start])
                self._on_marker(data[start:end].decode())
                sent = end
            position = max(end, start + 1)
        self._held = data[limit:]
        if limit > sent:
            self._on_text(data[sent:limit])

    def _longest(self, data: bytes, start: int) -> tuple[int, bool]:
        """Where the longest marker at `start` ends, and whether more data could change that."""
        longest = start
        for end in range(start + 1, len(data) + 1):
            candidate = data[start:end]
            if candidate in self._markers:
                longest = end
            if candidate not in self._prefixes:
                return longest, False
        return longest, True


@lru_cache(maxsize=64)  # some vocabularies have thousands of control tokens
def _index(markers: frozenset[str]) -> tuple[re.Pattern[bytes], set[bytes], set[bytes]]:
    encoded = {marker.encode() for marker in markers if marker}
    starts = b"".join({re.escape(marker[:1]) for marker in encoded})
    prefixes = {marker[:end] for marker in encoded for end in range(1, len(marker))}
    return re.compile(b"[%b]" % starts if starts else b"(?!)"), prefixes, encoded
