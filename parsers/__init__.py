"""Incremental parsers that split a model's output into reasoning, content and tool calls."""

from parsers.detection import detect
from parsers.events import Call, Content, Event, Header, Opening, Phase, Reasoning, merge
from parsers.formats import CALL_FORMATS, REASONING_FORMATS, Format
from parsers.lexers import Parser, TextParser, TokenParser, Vocabulary
from parsers.syntax import CallFormat, ReasoningFormat

__all__ = [
    "CALL_FORMATS",
    "REASONING_FORMATS",
    "Call",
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
]
