"""Llama's built-in tools: `<|python_tag|>NAME.call(key="value")`."""

import re
from collections.abc import Generator

from parsers.blocks import Block
from parsers.cursor import END, shown
from parsers.events import Call
from parsers.jsontext import is_json, json_object, quote

_SUFFIX = ".call"
# The template does not escape values, so a quote ends one only before a keyword or the end.
_KEYWORD = re.compile(r'\s*+(\w++)=(?:"(.*?)"|([^,"]++))\s*+(?:,(?=\s*+\w++=)|$)', re.DOTALL)


def read_builtin(block: Block, tag: str) -> Generator[None, str, str]:
    head: list[str] = []
    while (unit := (yield)).isalnum() or unit in (*"_.-", *" \n" * (not head)):
        head += unit.strip()
    name = "".join(head)
    if unit != "(" or name == _SUFFIX or not name.endswith(_SUFFIX):
        return unit
    units = []
    while (unit := (yield)) not in (END, tag):
        units.append(unit)
    if (text := shown(units).rstrip()).endswith(")"):
        block.deliver(Call(name.removesuffix(_SUFFIX), _keywords(text[:-1].strip())))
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
