"""Writes reasoning or content, trimming white space as it goes."""

from collections.abc import Callable


class Field:
    def __init__(self, emit: Callable[[str], None], *, trim_start: bool, hold_end: bool) -> None:
        self._emit = emit
        self._trim_start = trim_start
        self._hold_end = hold_end
        self._written = False
        self._held: list[str] = []  # white space that is trimmed unless text follows

    def write(self, text: str) -> None:
        if self._trim_start:
            text = text.lstrip()
        body = text.rstrip() if self._hold_end else text
        if body:
            self._trim_start, self._written = False, True
            self._emit("".join(self._held) + body)
            self._held.clear()
        if len(body) < len(text):
            self._held.append(text[len(body) :])

    def hold(self, marker: str) -> None:
        """Take a marker that is dropped unless text follows."""
        self._held.append(marker)

    def paragraph(self) -> None:
        """Part the text so far from any that follows by a blank line."""
        self._held[:] = ["\n\n"] * self._written
        self._trim_start = True

    def trim(self) -> None:
        """Drop the white space on both sides of this point."""
        self._held.clear()
        self._trim_start = True

    def flush(self) -> None:
        if (held := "".join(self._held)).isspace():
            self._emit(held)
        self._held.clear()
