"""What a parser emits, and where it stands."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from itertools import groupby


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


@dataclass(frozen=True, slots=True)
class Header:
    """What a Harmony header says, or has said so far."""

    channel: str | None = None  # its leading word; None if no channel is named
    recipient: str | None = None  # the tool's name, without `functions.`


def merge(events: Iterable[Event]) -> list[Event]:
    """Join neighbouring texts of one field. The result does not depend on how input was split."""
    merged: list[Event] = []
    for kind, run in groupby(events, type):
        if kind is Call:
            merged += run
        else:
            text = "".join(event.text for event in run if not isinstance(event, Call))
            merged.append(Content(text) if kind is Content else Reasoning(text))
    return merged
