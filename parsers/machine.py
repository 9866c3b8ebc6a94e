"""What the lexers need of a state machine."""

from abc import ABC, abstractmethod

from parsers.events import Event, Header, Phase


class Machine(ABC):
    _phase: Phase

    def __init__(self) -> None:
        self.events: list[Event] = []  # taken by the lexer after each piece
        self.malformed = 0
        self.repairs = 0

    @property
    def phase(self) -> Phase:
        return self._phase

    @property
    def done(self) -> bool:
        return self._phase is Phase.DONE

    @property
    def header(self) -> Header | None:
        return None

    @property
    def call_in_reasoning(self) -> bool:
        return False

    @abstractmethod
    def text(self, text: str) -> None:
        """Take whole characters, at least one. They are ignored once it is done."""

    @abstractmethod
    def marker(self, marker: str) -> None:
        """Take one of the format's markers. A `Control` must never come out as text."""

    @abstractmethod
    def finish(self, *, cut: bool) -> None:
        """Give out what is held back. The phase is DONE from then on."""
