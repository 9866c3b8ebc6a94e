"""`<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`"""

from parsers.blocks import END, Block, Reading, read_name, read_until, skip_space
from parsers.events import Call
from parsers.schema import typed_arguments
from parsers.syntax import CallFormat

OPEN, CLOSE = "<tool_call>", "</tool_call>"
KEY, KEY_END = "<arg_key>", "</arg_key>"
VALUE, VALUE_END = "<arg_value>", "</arg_value>"


def read(block: Block, unit: str) -> Reading:
    name, unit = yield from read_name()
    values = {}
    while name and unit == KEY:
        key, unit = yield from read_until((KEY_END, CLOSE))
        if unit == KEY_END:
            unit = yield from skip_space()
        if unit != VALUE:
            return unit
        values[key.strip()], unit = yield from read_until((VALUE_END,))
        if unit == END:
            return unit
        unit = yield from skip_space()
    # A lone word between the tags is a call only if it names a tool.
    if unit in (CLOSE, OPEN, END) and (values or name in block.tools):
        block.deliver(Call(name, typed_arguments(values, block.tools.get(name))))
    return "" if unit == CLOSE else unit


CALLS = CallFormat(
    signs=(OPEN, KEY, VALUE),
    opens=(OPEN,),
    markers=(OPEN, CLOSE, KEY, KEY_END, VALUE, VALUE_END),
    spelled=(CLOSE,),
    stops=("<|user|>", "<|observation|>"),
    read=read,
)
