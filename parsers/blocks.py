"""A call block: the output from a call's opening marker on, and the calls read from it."""

from collections.abc import Mapping

from parsers.cursor import Cursor
from parsers.deltas import Deltas
from parsers.events import Call, Event
from parsers.schema import Schema

Tools = Mapping[str, object]  # the JSON Schema of each tool's parameters, by the tool's name


class Block(Cursor):
    """What its reader passes, but neither delivers nor accepts, is shown as text."""

    def __init__(self, tools: Tools, *, deltas: bool) -> None:
        super().__init__()
        self.tools = tools
        self.events: list[Event] = []
        self.deltas = Deltas(self.events) if deltas else None
        self.accepted = 0  # how many of the units belong to calls
        self.accepted_repairs = 0
        self.tentative = False  # no marker says that it is a call, so it may be an answer
        self.written: list[str] = []  # the open call's arguments, where they are translated
        self._schemas: dict[str, Schema] = {}

    def schema(self, name: str) -> Schema:
        if name not in self._schemas:
            self._schemas[name] = Schema.of(self.tools.get(name))
        return self._schemas[name]

    def write(self, piece: str) -> None:
        self.written.append(piece)
        if self.deltas:
            self.deltas.write(piece)

    def deliver(self, call: Call) -> None:
        if self.deltas:
            self.deltas.end(call)
        self.events.append(call)
        self.accept()

    def accept(self) -> None:
        """Take all that was passed so far as call syntax."""
        self.accepted, self.accepted_repairs = self.mark()
