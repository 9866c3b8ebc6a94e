"""A chat request, in the form that every prompt is rendered from."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

Json = dict[str, Any]
Role = Literal["system", "user", "assistant", "tool"]


@dataclass
class PastCall:
    id: str
    name: str
    arguments: Json  # {"_raw": ...} if the model did not write a JSON object
    raw_arguments: str  # as the model wrote them
    result: str | None = None


@dataclass(frozen=True)
class Turn:
    """A message. A result lives in its call, so a `tool` turn is one whose call is missing."""

    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[PastCall, ...] = ()
    call_id: str = ""
    name: str = ""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json | None = None


@dataclass(frozen=True)
class Continuation:
    """The start of the reply, which the model is to continue."""

    reasoning: str
    content: str
    within_reasoning: bool
    empty_block: bool = False  # it began with an empty reasoning block, to skip thinking


@dataclass(frozen=True)
class ResponseFormat:
    schema: str  # JSON text
    description: str = ""


@dataclass(frozen=True)
class Effort:
    thinking: bool | None = None  # None leaves it to the template
    level: str = ""  # one of the model's own levels, if it has any


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    tools: tuple[Tool, ...] = ()
    continuation: Continuation | None = None
    effort: Effort = Effort()
    options: Json = field(default_factory=dict)  # chat_template_kwargs
    response_format: ResponseFormat | None = None
    generation_prompt: bool = True  # the prompt opens the model's turn

    @property
    def instructions(self) -> tuple[Turn, ...]:
        """The system messages that come before any other."""
        others = (i for i, turn in enumerate(self.turns) if turn.role != "system")
        return self.turns[: next(others, len(self.turns))]


def with_speaker(turn: Turn) -> Turn:
    """Put the speaker's name into the text, for a format that has no place for it."""
    if not (turn.name and turn.content):
        return turn
    return replace(turn, content=f"{turn.name}: {turn.content}", name="")


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)
