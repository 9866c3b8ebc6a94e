"""What a family's call reader is written with.

A reader is a generator. It starts with the unit that opened the block, and is sent each further
unit: one character, one whole marker, or END. It hands each whole call to `block.deliver`, and
returns the last unit it was sent if that is not part of the block, or else "". Whatever it has
neither delivered nor accepted by then is shown as text.
"""

from collections.abc import Container, Generator, Mapping
from typing import TypeVar

from parsers.events import Call

T = TypeVar("T")
Reads = Generator[None, str, T]
Reading = Reads[str]
Tools = Mapping[str, object]  # the JSON Schema of each tool's parameters, by the tool's name

END = ""  # the model stopped of its own accord; a reader must return on it

_NOT_IN_NAMES = '<>{}[]()"`'


class Control(str):
    """A marker that is never shown as text."""

    __slots__ = ()


def shown(units: list[str]) -> str:
    return "".join([unit for unit in units if type(unit) is not Control])


class Block:
    """One call block, while it is being read."""

    def __init__(self, tools: Tools, opener: str) -> None:
        self.tools = tools
        self.units = [opener]
        self.accepted = 0  # how many of the units belong to calls
        self.calls: list[Call] = []

    def deliver(self, call: Call) -> None:
        self.calls.append(call)
        self.accept()

    def accept(self) -> None:
        """Take all that was read so far as call syntax."""
        self.accepted = len(self.units)


def skip_space(unit: str = " ") -> Reads[str]:
    """Return the first unit that is not white space, starting with `unit`."""
    while unit.isspace():
        unit = yield
    return unit


def read_name(unit: str = " ") -> Reads[tuple[str, str]]:
    """Return a tool's name, which may be empty, and the first unit after it that is no space."""
    name = []
    unit = yield from skip_space(unit)
    while len(unit) == 1 and not unit.isspace() and unit not in _NOT_IN_NAMES:
        name.append(unit)
        unit = yield
    return "".join(name), (yield from skip_space(unit))


def read_until(ends: Container[str]) -> Reads[tuple[str, str]]:
    """Return the text before END or one of `ends`, and that unit."""
    units = []
    while (unit := (yield)) != END and unit not in ends:
        units.append(unit)
    return shown(units), unit
