"""What steering needs to know of a family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from parsers import Header
from runner.prompts.framing.demand import Demand
from runner.prompts.framing.lark import Lark


class Place(Enum):
    """A point in a reply at which a grammar may take over."""

    TURN = auto()  # nothing is written, and reasoning may come first
    ANSWER = auto()  # the prompt leaves off in content
    REASONED = auto()  # the model has ended its reasoning
    CLOSED = auto()  # after the forced `closing`
    RETRY = auto()  # likewise, to write again a call that was refused
    CALL = auto()  # the model has begun a call of its own accord


Key = Place | str  # a string is a function's name, and stands for the start of its arguments


class Rule(NamedTuple):
    body: str
    last: bool  # the reply ends with it, unless it opens reasoning
    proof: int = 0  # bytes, white space aside, that must match unforced before it is enforced


class Frame(ABC):
    calls_unoffered = False  # whether its parser finds calls in a request with no tools

    def __init__(self, demand: Demand, markers: Mapping[str, int]) -> None:
        self.demand = demand
        self.grammar = Lark(markers)

    @abstractmethod
    def rules(self) -> dict[Key, Rule]:
        """The grammar of each place that has one. Elsewhere the model is free."""

    @abstractmethod
    def closing(self, *, reasoning: bool, empty: bool) -> str:
        """The text, markers included, that leads to CLOSED, from reasoning or from after it."""

    @abstractmethod
    def reasoned(self, piece: bytes) -> bytes:
        """The part of the piece that ended reasoning with which REASONED begins."""

    @abstractmethod
    def call(self, header: Header | None, recent: bytes) -> tuple[Key, bytes]:
        """The rule for a call that has just begun, and what the output holds of it already."""
