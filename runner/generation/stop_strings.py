"""Ends content at a stop string, wherever the pieces happen to be split."""

from collections.abc import Iterable


class StopStrings:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._buffer = ""
        self.matched = ""

    def feed(self, text: str) -> str:
        """Return the text that is now known not to be part of a stop string."""
        if not self._stops:
            return text
        text = self._buffer + text
        # The first to be completed wins, as it would if the text came a character at a time.
        found = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if found:
            _, start, self.matched = min(found)
            self._buffer = ""
            return text[:start]
        safe = min(_start_of_partial(text, stop) for stop in self._stops)
        self._buffer = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._buffer = self._buffer, ""
        return text


def _start_of_partial(text: str, stop: str) -> int:
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
