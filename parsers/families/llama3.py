"""A bare `{"name": NAME, "parameters": {...}}`, or a builtin's `<|python_tag|>NAME.call(...)`."""

import re
from collections.abc import Collection

from parsers.blocks import END, Block, Reading, Reads, read_name, read_until, skip_space
from parsers.events import Call
from parsers.jsontext import JsonText, is_json, json_object, named_call, quote
from parsers.syntax import CallFormat

TAG = "<|python_tag|>"

# The template does not escape values, so a quote ends one only before a keyword or the end.
_KEYWORD = re.compile(r'\s*+(\w++)=(?:"(.*?)"|([^,"]++))\s*+(?:,(?=\s*+\w++=)|$)', re.DOTALL)


def read(block: Block, unit: str) -> Reading:
    tagged = unit == TAG
    if tagged:
        unit = yield from skip_space()
        if unit != "{":
            return (yield from _read_builtin(block, unit))
    while unit == "{":
        body = JsonText()
        body.add(unit)
        if not tagged and (unused := (yield from _read_head(body, block.tools))) is not None:
            return unused
        unit = yield from body.read((yield), (), one_value=True)
        call = named_call(body.text)
        if not call or not (tagged or call.name in block.tools):
            return ""
        block.deliver(call)
        if unit != END:
            unit = yield from skip_space()
        if unit == ";":
            block.accept()
            unit = yield from skip_space()
    return unit


def _read_head(body: JsonText, names: Collection[str]) -> Reads[str | None]:
    """Tell a call from a JSON answer early, so that the answer streams and survives a cut.

    Returns None after a start that only a call has, or else the unit that ruled a call out.
    """
    heads = [f'"name":{quote(name)}' for name in names]
    heads += ['"type":"function"', '"parameters":', '"arguments":']
    head = ""
    while head not in heads:
        unit = yield from skip_space()
        head += unit
        heads = [candidate for candidate in heads if candidate.startswith(head)]
        if unit == END or not heads:
            return unit
        body.add(unit)
    return None


def _read_builtin(block: Block, unit: str) -> Reading:
    name, unit = yield from read_name(unit)
    if unit != "(" or name == ".call" or not name.endswith(".call"):
        return unit
    text, unit = yield from read_until((TAG,))
    if text.rstrip().endswith(")"):
        block.deliver(Call(name.removesuffix(".call"), _keywords(text.rstrip()[:-1].strip())))
    return unit


def _keywords(text: str) -> str:
    members = {}
    position = 0
    while position < len(text):
        if not (keyword := _KEYWORD.match(text, position)):
            return text
        key, string, other = keyword.groups()
        members[key] = other.strip() if other and is_json(other) else quote(other or string)
        position = keyword.end()
    return json_object(members)


CALLS = CallFormat(
    signs=(r"<\|start_header_id\|>", r'\{"name": ', '"parameters": '),
    opens=(TAG,),
    bare="{",
    markers=(TAG,),
    control=True,
    stops=("<|eot_id|>", "<|eom_id|>"),
    read=read,
)
