"""A call's arguments in pieces."""

import json

import pytest

from parsers import (
    CALL_FORMATS,
    Call,
    CallAborted,
    CallDelta,
    Content,
    Format,
    TextParser,
    merge,
    write_call,
)
from tests.parsers.harness import Harness, vocabulary_for
from tests.parsers.test_calls import TOOLS, gemma, qwen

FILE = 'def f(x):\n    return {"é": x[0] < 1, \'🐙\': "a\\b"}\n' * 12
LONG = [
    ("save", {"path": "f.py", "text": FILE}),
    ("patch", {"edits": [{"old": FILE, "line": 1}, {"old": "b", "all": True}]}),
    ("unknown", {"text": FILE}),
]
SCHEMAS = TOOLS | {"unknown": {"type": "object"}}


def written(family, name, arguments):
    if family == "harmony":
        return f" to=functions.{name}<|message|>{json.dumps(arguments)}<|call|>"
    return write_call(family, name, arguments)


def feed(family, output, *, cut=False):
    parser = TextParser(Format(None, family), SCHEMAS, deltas=True)
    pieces = [output[start : start + 4] for start in range(0, len(output), 4)]
    return [event for piece in pieces for event in parser.feed(piece)] + parser.finish(cut)


@pytest.mark.parametrize("family", CALL_FORMATS)
def test_a_long_call_comes_in_small_pieces_that_add_up(family):
    for name, arguments in LONG:
        output = written(family, name, arguments)
        *deltas, call = feed(family, output)
        assert (call.name, json.loads(call.arguments)) == (name, arguments)
        assert merge(deltas) == [CallDelta(name, call.arguments)]
        assert max(len(delta.arguments) for delta in deltas) < 100

        [sent] = merge(feed(family, output[: len(output) // 2], cut=True))
        assert isinstance(sent, CallDelta)
        assert call.arguments.startswith(sent.arguments)


@pytest.mark.parametrize(
    ("family", "output"),
    [
        qwen("save", f"<parameter=text>\n{FILE}\n<parameter=path>\nf.py"),
        qwen("save", f"<parameter=path>\nf.py\n<parameter=text>\n{FILE}\n</parameter>"),
        qwen("patch", f"<parameter=edits>\n{[{'old': FILE, 'all': True}]}\n</parameter>"),
        qwen("patch", f'<parameter=edits>\n[ {{"\\u00e9" : {json.dumps(FILE)} }} ]\n</parameter>'),
        gemma(f"save{{text:`{FILE},path:`f.py`}}"),
        gemma(f"save{{text:`{FILE} `quoted` {FILE}`}}"),
        ("hermes", write_call("hermes", *LONG[0]).replace("\\n", "\n")),
    ],
    ids=range(7),
)
def test_no_repair_changes_a_piece(family, output):
    format = Format(None, family)
    harness = Harness(format, vocabulary_for(format), SCHEMAS, deltas=True)
    sent, call = harness.every_way(harness.vocabulary.encode(output))
    assert sent == CallDelta(call.name, call.arguments)
    assert FILE in "".join(map(str, leaves(json.loads(call.arguments))))


def leaves(value):
    if not isinstance(value, dict | list):
        return [value]
    return [
        leaf for v in (value.values() if isinstance(value, dict) else value) for leaf in leaves(v)
    ]


@pytest.mark.parametrize(
    ("family", "output", "then"),
    [
        ("hermes", write_call("hermes", *LONG[0]).replace('"path":', "path:"), Call),
        ("hermes", write_call("hermes", *LONG[0])[:-30], Content),
        (*qwen("save", f"<parameter=text>\n{FILE}", ""), Content),
        ("harmony", written("harmony", *LONG[0])[:-30], Call),
    ],
    ids=range(4),
)
def test_an_unreadable_call_is_aborted(family, output, then):
    assert [type(event) for event in merge(feed(family, output))] == [CallDelta, CallAborted, then]


@pytest.mark.parametrize(
    ("family", "output"),
    [
        ("hermes", write_call(None, *LONG[0])),
        ("hermes", '<tool_call>{"arguments": {"text": "a"}, "name": "save"}</tool_call>'),
        ("harmony", " to=python<|message|>print({1: 2})<|call|>"),
    ],
    ids=["no tags", "no name yet", "code"],
)
def test_a_call_that_is_certain_only_at_its_end_comes_whole(family, output):
    assert [type(event) for event in feed(family, output)] == [Call]
