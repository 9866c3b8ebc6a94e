"""Gemma 4: `<|channel>thought TEXT<channel|>` and `<|tool_call>call:NAME{...}<tool_call|>`."""

import re

from parsers.blocks import END, Block, Reading, Reads, read_name, read_until
from parsers.events import Call
from parsers.jsontext import PYTHON_WORDS, is_json, quote
from parsers.syntax import CallFormat, ReasoningFormat

THINK, THINK_END = "<|channel>", "<channel|>"
OPEN, CLOSE, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
STOPS = ("<turn|>", "<|tool_response>")

# A JSON string, a bare key after what may precede one, or a word.
_PART = re.compile(r'"(?:[^"\\]+|\\.)*"?|(?<=[{,])\s*+(?P<key>[^{}\[\],"]+):|\w+', re.DOTALL)


def read(block: Block, unit: str) -> Reading:
    name, unit = yield from read_name()
    prefix, _, name = name.partition(":")
    if prefix != "call" or not name or unit not in ("{", CLOSE):
        return unit
    written = "{}"
    if unit == "{":
        written, unit = yield from _read_arguments(block)
    arguments = _PART.sub(_as_json, written)
    if is_json(arguments):
        block.deliver(Call(name, arguments))
    elif unit == CLOSE:
        block.deliver(Call(name, written))
    return "" if unit == CLOSE else unit


def _read_arguments(block: Block) -> Reads[tuple[str, str]]:
    """Return the arguments with their strings as JSON, and the unit that ended them."""
    parts = ["{"]
    while True:
        text, unit = yield from read_until((QUOTE, OPEN, CLOSE))
        parts.append(text)
        if unit != QUOTE:
            return "".join(parts).rstrip(), unit
        text, unit = yield from read_until((QUOTE,))
        if unit == END:  # a string left open does not swallow the marker that ends the output
            return "".join([*parts, '"', text]), CLOSE if block.units[-2] == CLOSE else END
        parts.append(quote(text))


def _as_json(part: re.Match[str]) -> str:
    if part["key"]:
        return quote(part["key"].strip()) + ":"
    return PYTHON_WORDS.get(part[0], part[0])


REASONING = ReasoningFormat(
    signs=(re.escape(THINK), re.escape(THINK_END)),
    tokens=(THINK, THINK_END),
    open=THINK,
    label="thought",
    close=THINK_END,
    markers=(THINK, THINK_END),
    spelled=(THINK_END,),
    control=True,
    stops=STOPS,
)

CALLS = CallFormat(
    signs=(re.escape(OPEN + "call:"),),
    tokens=(OPEN, CLOSE, QUOTE),
    opens=(OPEN,),
    markers=(OPEN, CLOSE, QUOTE),
    control=True,
    stops=STOPS,
    read=read,
)
