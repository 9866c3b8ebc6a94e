"""Gives out a call's arguments in pieces, before the call is whole."""

from collections.abc import Container

from parsers.events import Call, CallAborted, CallDelta, Event
from parsers.jsontext import is_json


class Deltas:
    """The pieces add up to the arguments of the `Call` that follows, or `CallAborted` follows."""

    def __init__(self, events: list[Event]) -> None:
        self.only: Container[str] | None = None  # if set, no other name can be a call
        self._events = events
        self._name = ""
        self._written: list[str] = []
        self._flushed = 0  # how many of those pieces are in events

    def begin(self, name: str) -> None:
        self._name = name if self.only is None or name in self.only else ""

    def write(self, piece: str) -> None:
        if piece and self._name:
            self._written.append(piece)

    def flush(self) -> None:
        """Make one event of what was written since the last."""
        if pieces := self._written[self._flushed :]:
            self._flushed += len(pieces)
            self._events.append(CallDelta(self._name, "".join(pieces)))

    def end(self, call: Call | None) -> None:
        if sent := "".join(self._written):
            same = call and call.name == self._name and call.arguments.startswith(sent)
            if call and same and is_json(call.arguments):
                self.write(call.arguments[len(sent) :])
                self.flush()
            else:
                self.flush()
                self._events.append(CallAborted())
        self._name, self._written, self._flushed = "", [], 0
