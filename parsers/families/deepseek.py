"""DeepSeek's calls: R1 writes `function`, the separator, the name and fenced JSON; V3.1 writes
the name, the separator and JSON. Either reader takes both."""

from dataclasses import replace

from parsers.blocks import Block, Reading, read_name, skip_space
from parsers.events import Call
from parsers.jsontext import JsonText, as_arguments
from parsers.syntax import CallFormat

SECTION, SECTION_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
OPEN, CLOSE = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"
FENCE = "```"


def read(block: Block, unit: str) -> Reading:
    if unit == SECTION:
        unit = yield from skip_space()
    while unit == OPEN:
        name, unit = yield from read_name()
        if not name or unit != SEPARATOR:
            return unit
        unit = yield from skip_space()
        if name == "function":
            real_name, unit = yield from read_name(unit)
            name = real_name or name
        body = JsonText()
        unit = yield from body.read(unit, (OPEN, CLOSE, SECTION_END))
        arguments = _unfenced(body.text)
        if unit not in (CLOSE, SECTION_END) and not (arguments and body.whole):
            return unit
        block.deliver(Call(name, as_arguments(arguments)))
        if unit == CLOSE:
            unit = yield from skip_space()
    if unit == SECTION_END and block.calls:
        block.accept()
        return ""
    return unit


def _unfenced(text: str) -> str:
    if not text.startswith(FENCE):
        return text
    return text.removeprefix(FENCE).removeprefix("json").removesuffix(FENCE).strip()


V3_CALLS = CallFormat(
    signs=(OPEN, SEPARATOR),
    opens=(SECTION, OPEN),
    markers=(SECTION, SECTION_END, OPEN, CLOSE, SEPARATOR),
    control=True,
    stops=("<｜end▁of▁sentence｜>",),
    read=read,
)
R1_CALLS = replace(V3_CALLS, signs=(OPEN, SEPARATOR, FENCE + "json"))
