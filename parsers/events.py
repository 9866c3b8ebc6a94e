"""What a parser emits, and where it stands."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from itertools import groupby
from typing import Any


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


@dataclass(frozen=True, slots=True)
class CallDelta:
    """The next piece of the open call's arguments."""

    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class CallAborted:
    """The deltas since the last call belong to no call that can be read."""


Event = Reasoning | Content | Call | CallDelta | CallAborted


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
    for kind, group in groupby(events, type):
        run: list[Any] = list(group)
        if len(run) == 1 or kind in (Call, CallAborted):
            merged += run
        elif kind is CallDelta:
            merged.append(CallDelta(run[0].name, "".join([delta.arguments for delta in run])))
        else:
            merged.append(kind("".join([event.text for event in run])))
    return merged
