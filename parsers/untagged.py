"""Reads calls that lack their tags: JSON, bare or fenced, and Python's `name(key=value)`.

They count only if each names an offered tool, and together they are the whole answer.
"""

import json
from collections.abc import Collection

from parsers.blocks import Block
from parsers.calls import call_reader
from parsers.cursor import END, SPACES, Reads
from parsers.events import Call
from parsers.json_calls import FENCE
from parsers.jsontext import is_json, repaired
from parsers.syntax import CallSyntax, JsonObject, Keywords, Slot

JSON_CALL = CallSyntax((Slot.BODY,), JsonObject())
_JSON = call_reader(JSON_CALL, ())
_PYTHON = call_reader(CallSyntax((Slot.NAME, Slot.BODY), Keywords()), ())
_KEYS = {"name", "arguments", "parameters", "type", "id"}
# A call in a block of Python is an example of code.
_LANGUAGES = {"": False, "json": False, "tool_call": True, "tool_code": True}
_ENDS_LANGUAGE = SPACES | set("{[")


def read_untagged(block: Block, closers: Collection[str]) -> Reads[None]:
    """`closers` are the family's closing tags, which a model may write without the opening one."""
    block.deltas = None  # nothing is certain before the answer ends
    calls: list[Call] = []
    while (unit := (yield from block.skip_space())) != END:
        if calls and unit in closers:
            block.position += 1
        elif not (yield from _read_group(block, calls)):
            block.reset((0, 0))
            return
    block.repairs += 1
    for call in calls:
        block.deliver(call)


def _read_group(block: Block, calls: list[Call]) -> Reads[bool]:
    python = True
    if fenced := (yield from block.take(FENCE)):
        language = yield from block.read_until(_ENDS_LANGUAGE, max(map(len, _LANGUAGES)) + 1)
        if (language := language.lower()) not in _LANGUAGES:
            return False
        python = _LANGUAGES[language]
    listed = yield from block.take("[")
    while call := (yield from _read_call(block, python=python)):
        calls.append(call)
        _ = (yield from block.take(",")) or (yield from block.take(";"))
        if (yield from block.skip_space()) in ("]", "`", END) or not (listed or fenced):
            closed = not listed or (yield from block.take("]"))
            return closed and (not fenced or (yield from block.take(FENCE)))
    return False


def _read_call(block: Block, *, python: bool) -> Reads[Call | None]:
    unit = yield from block.skip_space()
    if unit != "{":
        names = [f"{name}(" for name in block.tools]
        named = python and (yield from block.look(block.take_any(names)))
        return (yield from _PYTHON.read_one(block)) if named else None
    start = block.position
    call = yield from _JSON.read_one(block)
    text = block.since(start)
    if not (call and is_json(text := repaired(text) or text) and is_json(call.arguments)):
        return None
    # An object with other keys, or with no arguments, is data that names a tool.
    keys = json.loads(text, parse_int=len).keys()
    is_call = keys <= _KEYS and keys & {"arguments", "parameters"} and call.arguments[0] == "{"
    return call if is_call else None
