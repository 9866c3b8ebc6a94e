"""`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`"""

from parsers.blocks import END, Block, Reading, Reads, read_name, read_until, shown, skip_space
from parsers.events import Call
from parsers.families import hermes
from parsers.schema import typed_arguments
from parsers.syntax import CallFormat

OPEN, CLOSE = "<tool_call>", "</tool_call>"
FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"

# Values are not escaped, so an end tag counts only before one that may follow it.
_ENDS_VALUE = {
    PARAMETER_END: (PARAMETER, FUNCTION_END, CLOSE),
    FUNCTION_END: (CLOSE,),
}


def read(block: Block, unit: str) -> Reading:
    wrapped = unit == OPEN  # Qwen3-Coder often leaves the outer tag out
    if wrapped:
        unit = yield from skip_space()
    if unit == "{":  # the JSON of earlier Qwen models
        return (yield from hermes.read_object(block, unit))
    while unit == FUNCTION:
        name, unit = yield from read_name()
        if not name or unit != ">" or not (wrapped or name in block.tools):
            return unit
        values = {}
        unit = yield from skip_space()
        while unit == PARAMETER:
            key, unit = yield from read_until((">", "\n", CLOSE))
            if unit != ">":
                return unit
            values[key.strip()], unit = yield from _read_value()
        if unit == FUNCTION_END:
            unit = yield from skip_space()
        elif unit != CLOSE:
            return unit
        block.deliver(Call(name, typed_arguments(values, block.tools.get(name))))
    return "" if unit == CLOSE else unit


def _read_value() -> Reads[tuple[str, str]]:
    units: list[str] = []
    last, end = "", 0  # the last unit that is no space, and its place
    while (unit := (yield)) != END and unit not in _ENDS_VALUE.get(last, ()):
        if not unit.isspace():
            last, end = unit, len(units)
        units.append(unit)
    return shown(units[:end]).removeprefix("\n").removesuffix("\n"), unit


CALLS = CallFormat(
    signs=(OPEN, FUNCTION, PARAMETER),
    opens=(OPEN, FUNCTION),
    markers=(OPEN, CLOSE),
    spelled=(CLOSE, FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END),
    stops=("<|im_end|>",),
    read=read,
)
