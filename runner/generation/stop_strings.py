"""Ends content at a stop string, wherever the pieces happen to be split."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """The work is linear: each character is tried once as a start, and once as each stop's end."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted({stop for stop in stops if stop})
        self._longest = max(map(len, self._stops), default=0)
        self._buffer = ""  # the longest end of the text that a stop string begins with
        self.matched = ""
        self.enabled = True  # until it is, a stop string may begin, but one that ends is only text

    def feed(self, text: str) -> str:
        """Return the text that is now known not to be part of a stop string."""
        if not self._stops:
            return text
        searched, text = len(self._buffer), self._buffer + text
        found = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if (at := text.find(stop, max(0, searched - len(stop) + 1))) >= 0
        ]
        if found and self.enabled:
            # The first to be completed wins, as it would if the text came a character at a time.
            _, start, self.matched = min(found)
            self._buffer = ""
            return text[:start]
        safe = max(0, len(text) - self._longest)
        while not self._begins_stop(text[safe:]):
            safe += 1
        self._buffer = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._buffer = self._buffer, ""
        return text

    def _begins_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
