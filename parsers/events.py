"""What a parser emits, and where it stands."""

from dataclasses import dataclass
from enum import StrEnum


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """A whole call. `arguments` is JSON text, or what the model wrote if that is not JSON."""

    name: str
    arguments: str


Event = Reasoning | Content | Call


class Phase(StrEnum):
    """What the next text would be part of."""

    FRAMING = "framing"  # a header, or the start of output before anything is decided
    REASONING = "reasoning"
    CONTENT = "content"
    CALL = "call"
    DONE = "done"  # the model has ended its turn, and further input is ignored


class Opening(StrEnum):
    """Where the prompt leaves off."""

    TURN = "turn"  # at the start of the model's turn
    REASONING = "reasoning"  # just after the marker that opens reasoning
    ANSWER = "answer"  # just after closed reasoning, or with thinking switched off
    WITHIN_REASONING = "within-reasoning"  # in reasoning to be continued, so nothing is trimmed
    WITHIN_CONTENT = "within-content"  # likewise, in content
