"""`[THINK]TEXT[/THINK]`, and three forms of `[TOOL_CALLS]`. Each reader takes all three."""

import re
from dataclasses import replace

from parsers.blocks import END, Block, Reading, read_name, skip_space
from parsers.events import Call
from parsers.jsontext import JsonText, as_arguments, is_json, named_call
from parsers.syntax import CallFormat, ReasoningFormat

THINK, THINK_END = "[THINK]", "[/THINK]"
OPEN, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


def read(block: Block, unit: str) -> Reading:
    name, unit = yield from read_name()
    if not name:
        return (yield from _read_array(block)) if unit == "[" else unit
    if unit == CALL_ID:
        _, unit = yield from read_name()
    if unit == ARGS:
        unit = yield from skip_space()
    elif unit != "{":
        return unit
    body = JsonText()
    unit = yield from body.read(unit, (OPEN,), one_value=True)
    if unit not in (OPEN, END) and not is_json(body.text):
        # With no closing marker, invalid arguments reach to the next call or the end.
        unit = yield from body.read((yield), (OPEN,))
    block.deliver(Call(name, as_arguments(body.text)))
    return unit if unit == OPEN else ""


def _read_array(block: Block) -> Reading:
    unit = yield from skip_space()
    while unit == "{":
        body = JsonText()
        unit = yield from body.read(unit, (OPEN,), one_value=True)
        # Unbalanced arguments take the array's own bracket with them.
        if not (call := named_call(body.text.removesuffix("]").rstrip())):
            return unit if unit == OPEN else ""
        block.deliver(call)
        if unit == "}":
            unit = yield from skip_space()
        if unit == ",":
            block.accept()
            unit = yield from skip_space()
    if unit == "]" and block.calls:
        block.accept()
        return ""
    return unit


REASONING = ReasoningFormat(
    signs=(re.escape(THINK), re.escape(THINK_END)),
    open=THINK,
    close=THINK_END,
    markers=(THINK, THINK_END),
    spelled=(THINK_END,),
    control=True,
)

# [TOOL_CALLS]NAME[ARGS]{...}
CALLS = CallFormat(
    signs=(re.escape(OPEN), re.escape(ARGS)),
    opens=(OPEN,),
    markers=(OPEN, CALL_ID, ARGS),
    control=True,
    stops=("</s>",),
    read=read,
)
# [TOOL_CALLS]NAME[CALL_ID]ID[ARGS]{...}
SMALL_CALLS = replace(CALLS, signs=(*CALLS.signs, re.escape(CALL_ID)))
# [TOOL_CALLS][{"name": NAME, "arguments": {...}, "id": ID}]
NEMO_CALLS = replace(CALLS, signs=(re.escape(OPEN),))
