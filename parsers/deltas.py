"""Gives out a call's arguments in pieces, before the call is whole."""

from parsers.events import Call, CallAborted, CallDelta, Event
from parsers.jsontext import is_json


class Deltas:
    """The pieces add up to the arguments of the `Call` that follows, or `CallAborted` follows."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events
        self._name = ""
        self._sent: list[str] = []

    def begin(self, name: str) -> None:
        self._name = name

    def write(self, piece: str) -> None:
        if piece and self._name:
            self._sent.append(piece)
            self._events.append(CallDelta(self._name, piece))

    def end(self, call: Call | None) -> None:
        if sent := "".join(self._sent):
            same = call and call.name == self._name and call.arguments.startswith(sent)
            if call and same and is_json(call.arguments):
                self.write(call.arguments[len(sent) :])
            else:
                self._events.append(CallAborted())
        self._name, self._sent = "", []
