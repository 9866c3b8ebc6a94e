"""How a family declares its markers."""

from collections.abc import Callable
from dataclasses import dataclass

from parsers.blocks import Block, Reading


@dataclass(frozen=True, kw_only=True)
class Syntax:
    signs: tuple[str, ...]  # patterns that a chat template of this format has, all of them
    tokens: tuple[str, ...] = ()  # added tokens that, together, only this format's models have
    markers: tuple[str, ...] = ()  # text unless written as their token, if the model has one
    spelled: tuple[str, ...] = ()  # count however they are written
    control: bool = False  # whether a marker that means nothing where it stands is dropped
    stops: tuple[str, ...] = ()  # end the turn, besides the model's own end-of-sequence token


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat(Syntax):
    open: str
    close: str
    label: str = ""  # a word after `open` that is no part of the reasoning


@dataclass(frozen=True, kw_only=True)
class CallFormat(Syntax):
    opens: tuple[str, ...] = ()  # the markers that begin a call block
    bare: str = ""  # a character that begins one, as the first of the content
    read: Callable[[Block, str], Reading] | None = None  # None in Harmony: a call is a message
