"""What a request asks of a reply's form, and what guided decoding needs to know of a family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from parsers import Format, Header
from runner.prompts.grammar.lark import ANY_OBJECT, Gbnf, Lark, Schema


class Function(NamedTuple):
    parameters: Schema
    constrained: bool  # its arguments must satisfy `parameters`, which is then known to compile

    @property
    def schema(self) -> Schema:
        return self.parameters if self.constrained else ANY_OBJECT


@dataclass(frozen=True)
class Constraints:
    content: Schema | Gbnf | None = None
    functions: Mapping[str, Function] = field(default_factory=dict)  # those that may be called
    required: bool = False
    forbidden: bool = False
    single: bool = False

    @property
    def source(self) -> str:
        """The request's field to name if they cannot be enforced."""
        if self.content is None:
            return "tools"
        return "grammar" if isinstance(self.content, Gbnf) else "response_format"

    @property
    def constrains_answer(self) -> bool:
        """Whether all that follows the reasoning is constrained."""
        return self.required or self.content is not None

    @property
    def constrains_calls(self) -> bool:
        return any(function.constrained for function in self.functions.values())


class Entry(Enum):
    """A point in a reply at which a grammar may take over."""

    TURN = auto()  # nothing is written, and reasoning may come first
    ANSWER = auto()  # the prompt leaves off in content
    REASONED = auto()  # the model has ended its reasoning
    CLOSED = auto()  # after the forced `closing`
    RETRY = auto()  # likewise, to write again a call that was refused
    CALL = auto()  # the model has begun a call of its own accord


Key = Entry | str  # a string is a function's name, and stands for the start of its arguments


class Rule(NamedTuple):
    body: str
    last: bool  # the reply ends with it, unless it opens reasoning
    trigger: int = 0  # bytes, white space aside, that must match unforced before it is enforced


class ReplyGrammar(ABC):
    calls_unoffered = False  # whether its parser finds calls in a request with no tools

    def __init__(
        self, format: Format, constraints: Constraints, markers: Mapping[str, int]
    ) -> None:
        self.format, self.constraints, self.lark = format, constraints, Lark(markers)

    @abstractmethod
    def rules(self) -> dict[Key, Rule]:
        """The grammar of each entry point that has one. Elsewhere the model is free."""

    @abstractmethod
    def closing(self, *, reasoning: bool, empty: bool) -> str:
        """The text, markers included, that leads to CLOSED, from reasoning or from after it."""

    def reasoned(self, piece: bytes) -> bytes:
        """The part of the piece that ended reasoning with which REASONED begins."""
        return b""

    @abstractmethod
    def call(self, header: Header | None, recent: bytes) -> tuple[Key, bytes]:
        """The rule for a call that has just begun, and what the output holds of it already."""
