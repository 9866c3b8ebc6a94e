"""A well-formed call is read exactly, with no repair, whatever its values hold."""

import json
from random import Random

import pytest

from parsers import CALL_FORMATS, Call, CallDelta, Format, TextParser, merge, write_call
from parsers.syntax import BareKeys, Elements, Json, JsonObject, Keywords, Tags

KEYS = ("text", "path", "n", "a-b", "é")
PARTS = (
    *KEYS,
    *"\"'\\\n\t ,:={}[]()<>`🐙",
    *("True", "None", "null", "12", "-", "x" * 70, "f", "f(", "call:", "```", '", "', ",path:"),
    *("<tool_call>", "<function=f>", "<parameter=", "<b>", "</", "<arg_key>", "</think>"),
)
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
# The arguments' text, for the families that released programs have been reading.
LAYOUTS = {BareKeys: (",", ":"), Tags: None, Json: None, JsonObject: None}


def random_value(random, depth=0):
    kind = random.randrange(8 if depth < 2 else 6)
    if kind < 4:
        return "".join(random.choices(PARTS, k=random.randrange(7)))
    if kind < 6:
        return random.choice((True, False, None, 0, -7, 1.5, 2e-9))
    items = [random_value(random, depth + 1) for _ in range(random.randrange(4))]
    if kind == 6:
        return items[:1] * len(items)
    return dict(zip(random.sample(KEYS, len(items)), items, strict=True))


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {k: schema_of(v) for k, v in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[0]) if value else {}}
    return {"type": TYPES[type(value)]}


def random_calls(family, count):
    random = Random(family)
    for _ in range(count):
        arguments = {key: random_value(random) for key in random.sample(KEYS, random.randrange(4))}
        yield arguments, {"f": schema_of(arguments)}, write_call(family, "f", arguments)


@pytest.mark.parametrize("family", [name for name in CALL_FORMATS if name != "harmony"])
def test_it_is_read_exactly_and_its_deltas_add_up(family):
    body = type(CALL_FORMATS[family].syntax.body)
    for arguments, tools, output in random_calls(family, 40 if body in (Json, JsonObject) else 150):
        parser = TextParser(Format("think", family), tools, deltas=True)
        *deltas, call = merge(parser.feed(output) + parser.finish())
        assert isinstance(call, Call), output
        assert (call.name, json.loads(call.arguments)) == ("f", arguments), output
        assert deltas in ([], [CallDelta("f", call.arguments)]), output
        if body not in (Keywords, Elements):
            layout = json.dumps(arguments, ensure_ascii=False, separators=LAYOUTS[body])
            assert (call.arguments, parser.malformed) == (layout, 0), output
