"""Incremental parsers that split a model's output into reasoning, content and tool calls."""

from parsers.detection import detect
from parsers.events import (
    Call,
    CallAborted,
    CallDelta,
    Content,
    Event,
    Header,
    Opening,
    Phase,
    Reasoning,
    merge,
)
from parsers.families import CALL_FORMATS, REASONING_FORMATS
from parsers.formats import Format
from parsers.lexers import Parser, TextParser, TokenParser, Vocabulary
from parsers.syntax import CallFormat, ReasoningFormat
from parsers.writing import write_call

__all__ = [
    "CALL_FORMATS",
    "REASONING_FORMATS",
    "Call",
    "CallAborted",
    "CallDelta",
    "CallFormat",
    "Content",
    "Event",
    "Format",
    "Header",
    "Opening",
    "Parser",
    "Phase",
    "Reasoning",
    "ReasoningFormat",
    "TextParser",
    "TokenParser",
    "Vocabulary",
    "detect",
    "merge",
    "write_call",
]
