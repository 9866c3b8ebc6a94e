"""Every marker of every family's calls, left out or doubled in turn."""

import json
import re

import pytest

from parsers import CALL_FORMATS, Call, CallAborted, Content, Format, TextParser, write_call
from parsers.syntax import BareKeys, Elements, Tags
from tests.parsers.test_calls import TOOLS

LONG = "A line of a file, with {braces} and <b>tags</b>.\n" * 4 + "The end"
CALLS = [
    ("tide", {"days": 2, "port": "Saint Malo"}),
    ("save", {"text": LONG, "path": "a.txt"}),
    ("tag", {"labels": ["a", "b"], "opts": {"k": "v"}}),
]
FAMILIES = [
    name
    for name, format in CALL_FORMATS.items()
    if format.syntax and isinstance(format.syntax.body, Tags | BareKeys | Elements)
]


def slips(format, output):
    markers = sorted(format.markers | format.spelled, key=len, reverse=True)
    for found in re.finditer("|".join(map(re.escape, markers)), output):
        start, end = found.span()
        yield output[:end] + output[start:]
        # A marker that has a line to itself is left out with it.
        own_line = output[start - 1 : start] == output[end : end + 1] == "\n"
        yield output[:start] + output[end + own_line :]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_with_one_slip_is_exact_or_text(family):
    format = Format(None, family)
    for call in CALLS:
        for output in slips(format, write_call(family, *call)):
            parser = TextParser(format, TOOLS, deltas=True)
            events = parser.feed(output) + parser.finish()
            if calls := [(e.name, json.loads(e.arguments)) for e in events if isinstance(e, Call)]:
                assert calls == [call], output
                assert parser.repairs and CallAborted() not in events, output
            else:
                assert family not in ("qwen-xml", "glm"), output
                assert any(isinstance(event, Content) for event in events), output
