"""Reads output that is still arriving.

Output is a list of units: single characters and whole markers. A reader is a generator that yields
when it needs more of them. It may look ahead and go back, so what it decides never depends on how
the output was split.
"""

from collections.abc import Callable, Container, Generator, Iterable
from typing import TypeVar

from parsers.syntax import is_marker

T = TypeVar("T")
Reads = Generator[None, None, T]

END = ""  # the model stopped of its own accord
SPACES = frozenset(filter(str.isspace, map(chr, range(0x3001))))
LONGEST_KEY = 256
_RUN = 32  # units that one scan passes, at most


class Control(str):
    """A marker that is never shown as text."""

    __slots__ = ()


def shown(units: Iterable[str]) -> str:
    return "".join([unit for unit in units if type(unit) is not Control])


class Cursor:
    def __init__(self) -> None:
        self.units: list[str] = []
        self.position = 0
        self.ended = False  # no more units will come
        self.repairs = 0  # slips in what was read

    def mark(self) -> tuple[int, int]:
        return self.position, self.repairs

    def reset(self, mark: tuple[int, int]) -> None:
        self.position, self.repairs = mark

    def look(self, reader: Reads[T]) -> Reads[T]:
        """What a reader finds, without moving."""
        mark = self.position, self.repairs
        found = yield from reader
        self.position, self.repairs = mark
        return found

    def peek(self) -> Reads[str]:
        while self.position >= len(self.units):
            if self.ended:
                return END
            yield
        return self.units[self.position]

    def skip_space(self) -> Reads[str]:
        """Move to the next unit that is no white space, and return it."""
        units = self.units
        while True:
            if self.position < len(units):
                if (unit := units[self.position]) not in SPACES:
                    return unit
                self.position += 1
            elif self.ended:
                return END
            else:
                yield

    def take(self, text: str) -> Reads[bool]:
        """Pass white space and then `text`, or else stay."""
        start = self.position
        if start == len(self.units) or (unit := self.units[start]) in SPACES:
            unit = yield from self.skip_space()
        if unit == text:
            self.position += 1
            return True
        if unit == text[0] and not is_marker(text):
            for character in text:
                if (yield from self.peek()) != character:
                    break
                self.position += 1
            else:
                return True
        self.position = start
        return False

    def take_any(self, texts: list[str], *, spaced: bool = False) -> Reads[bool]:
        """Pass one of `texts`, reading no further than it must. `spaced` ignores white space."""
        read = ""
        while read not in texts:
            read += (unit := (yield from self.skip_space() if spaced else self.peek()))
            self.position += 1
            texts = [text for text in texts if text.startswith(read)]
            if unit == END or not texts:
                return False
        return True

    def stream(self, write: Callable[[str], None], stops: Container[str] = ()) -> Reads[str]:
        """Hand on text as it arrives. Returns what ends it: a marker, END or one of `stops`."""
        units = self.units
        while True:
            if self.position == len(units):
                if self.ended:
                    return END
                yield
            elif len(unit := units[self.position]) > 1 or unit in stops:
                return unit
            else:
                write(self.scan(stops))

    def scan(self, stops: Container[str] = ()) -> str:
        """Pass characters that have arrived, up to a marker or one of `stops`."""
        run = self.units[self.position : self.position + _RUN]
        count = 0
        for unit in run:
            if len(unit) > 1 or unit in stops:
                del run[count:]
                break
            count += 1
        self.position += count
        return "".join(run)

    def read_until(self, stops: Container[str] = (), limit: int | None = None) -> Reads[str]:
        """The text up to a marker, END or one of `stops`, or its first `limit` characters."""
        units, start = self.units, self.position
        end = start
        while end - start != limit:
            if end < len(units):
                if len(unit := units[end]) > 1 or unit in stops:
                    break
                end += 1
            elif self.ended:
                break
            else:
                yield
        self.position = end
        return "".join(units[start:end])

    def since(self, start: int) -> str:
        return shown(self.units[start : self.position])
