"""What a request asks of a reply's form, whatever the model's family."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from runner.prompts.framing.lark import ANY_OBJECT, Schema


@dataclass(frozen=True)
class Function:
    parameters: Schema
    held: bool  # its arguments must satisfy `parameters`, which is then known to compile

    @property
    def schema(self) -> Schema:
        return self.parameters if self.held else ANY_OBJECT


@dataclass(frozen=True)
class Demand:
    content: Schema | None = None
    functions: Mapping[str, Function] = field(default_factory=dict)  # those that may be called
    required: bool = False
    forbidden: bool = False
    single: bool = False

    @property
    def binds_answer(self) -> bool:
        """Whether all that follows the reasoning is constrained."""
        return self.required or self.content is not None

    @property
    def holds_calls(self) -> bool:
        return any(function.held for function in self.functions.values())
