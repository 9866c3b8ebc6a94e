"""Reasoning that is written inline: in an assistant's text, or at the end of a prompt."""

from parsers import REASONING_FORMATS, Opening, ReasoningFormat
from runner.prompts.conversation import Continuation

# Chat apps write `<think>` around any model's reasoning.
THINK = REASONING_FORMATS["think"]


def split_reasoning(content: str, format_name: str | None) -> Continuation | None:
    """Split text that begins with reasoning. A model that never reasons keeps its text."""
    if format_name is None:
        return None
    text = content.lstrip()
    for style in (THINK, REASONING_FORMATS[format_name]):
        if text.startswith(style.open):
            rest = text.removeprefix(style.open).removeprefix(style.label).lstrip()
            reasoning, closed, answer = rest.partition(style.close)
            if not closed:
                return Continuation(reasoning, "", within_reasoning=True)
            reasoning = reasoning.rstrip()
            return Continuation(reasoning, answer.lstrip(), False, empty_block=not reasoning)
    return None


def split_opening(prompt: str, style: ReasoningFormat | None) -> tuple[str, Opening]:
    """The prompt without the reasoning markers at its end, and where those leave the model."""
    if style is None:
        return prompt, Opening.TURN
    before, text, opening = prompt, prompt.rstrip(), Opening.TURN
    if closer := next(filter(text.endswith, style.closes), ""):
        before = text.removesuffix(closer)
        text, opening = before.rstrip(), Opening.ANSWER
    if opener := next(filter(text.endswith, (tag + style.label for tag in style.opens)), ""):
        return text.removesuffix(opener), Opening.REASONING if opening is Opening.TURN else opening
    # Where a turn is several messages, the marker that ends reasoning ends the user's text too.
    return (prompt, Opening.TURN) if style.header else (before, opening)
