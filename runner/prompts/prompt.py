"""A rendered prompt."""

from dataclasses import dataclass

from parsers.events import Opening
from runner.engines.interface import MediaSpan
from runner.engines.tokenizer import Span


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: list[int]
    opening: Opening
    # Ascending token counts at which later prompts are likely to branch off: the end of the
    # instructions and tools, and the end of what the next turn will render the same way.
    checkpoints: tuple[int, ...] = ()
    media: tuple[MediaSpan, ...] = ()


@dataclass(frozen=True)
class PromptText:
    """A prompt before it is tokenized. Each span that is not literal is exactly one marker."""

    spans: list[Span]
    opening: Opening
    checkpoints: tuple[int, ...]  # as character counts
