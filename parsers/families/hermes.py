"""`<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`, as in Hermes, Qwen2.5 and Qwen3."""

from parsers.blocks import Block, Reading, skip_space
from parsers.jsontext import JsonText, named_call
from parsers.syntax import CallFormat

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def read(block: Block, unit: str) -> Reading:
    return (yield from read_object(block, (yield from skip_space())))


def read_object(block: Block, unit: str) -> Reading:
    if unit != "{":
        return unit
    body = JsonText()
    body.add(unit)
    unit = yield from skip_space()
    if unit != '"':
        return unit
    unit = yield from body.read(unit, (OPEN, CLOSE))
    if (unit == CLOSE or body.whole) and (call := named_call(body.text)):
        block.deliver(call)
    return "" if unit == CLOSE else unit


CALLS = CallFormat(
    signs=(r'(?s)<tool_call>(?!</).{0,120}\{\\?"(?:name|arguments)\\?"', CLOSE),
    opens=(OPEN,),
    markers=(OPEN, CLOSE),
    spelled=(CLOSE,),
    stops=("<|im_end|>",),
    read=read,
)
