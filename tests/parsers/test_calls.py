"""Calls with slips, calls without tags, and each family's own. Expected values are model-labelled."""

# ruff: noqa: E501

import json
from pathlib import Path

import pytest

from parsers import Call, CallAborted, Content, Format, Opening, Reasoning, TextParser, merge
from tests.parsers.harness import Harness, text_of, vocabulary_for

CASES = json.loads(Path(__file__).with_name("calls.json").read_text())
STRING = {"type": "string"}
PROPERTIES = {
    "tide": {"port": STRING, "days": {"type": "integer"}},
    "save": {"path": STRING, "text": STRING},
    "run": {"cmd": STRING, "quiet": {"type": "boolean"}},
    "tag": {"labels": {"type": "array", "items": STRING}, "opts": {"type": "object"}},
    "patch": {"edits": {"type": "array", "items": {"type": "object"}}},
}
TOOLS = {name: {"type": "object", "properties": keys} for name, keys in PROPERTIES.items()}


def calls_in(events):
    return [(call.name, json.loads(call.arguments)) for call in events if isinstance(call, Call)]


def every_split(format, output, tools=TOOLS, opening=Opening.TURN):
    """The events, the same from both lexers and for every split, and the number of repairs."""
    vocabulary = vocabulary_for(format)
    events = Harness(format, vocabulary, tools, opening).every_way(vocabulary.encode(output))
    for split in range(len(output)):
        parser = TextParser(format, tools, opening)
        assert (
            merge(parser.feed(output[:split]) + parser.feed(output[split:]) + parser.finish())
            == events
        )
    return events, parser.repairs


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case):
    format, tools = Format(case["reasoning"], case["calls"]), {n: TOOLS[n] for n in case["tools"]}
    events, _ = every_split(format, case["say"], tools, Opening(case["opening"]))
    assert case["expect"] == {
        "reasoning": text_of(events, Reasoning),
        "content": text_of(events, Content),
        "tool_calls": [{"name": name, "arguments": values} for name, values in calls_in(events)],
    }


def qwen(name, body, end="\n</function>\n</tool_call>"):
    return "qwen-xml", f"<tool_call>\n<function={name}>\n{body}{end}"


def glm(body):
    for short, tag in {
        "(": "<arg_key>",
        ")": "</arg_key>",
        "«": "<arg_value>",
        "»": "</arg_value>",
    }.items():
        body = body.replace(short, tag)
    return "glm", f"<tool_call>{body}</tool_call>"


def gemma(body):
    return "gemma", "<|tool_call>call:" + body.replace("`", '<|"|>') + "<tool_call|>"


def both(first, second):
    return first[0], f"{first[1]}\n{second[1]}"


PORT, DAYS, END = "<parameter=port>\nCork", "\n<parameter=days>\n2", "\n</parameter>"
CORK, CORK_2 = ("tide", {"port": "Cork"}), ("tide", {"port": "Cork", "days": 2})
NOTE = ("save", {"path": "a.txt", "text": "hi"})
JSON = '{"name": "tide", "arguments": {"port": "Cork"}}'

# fmt: off
REPAIRED = [
    (qwen("tide", PORT + END + END + DAYS + END), CORK_2),
    (qwen("tide", "<parameter=" + PORT + END), CORK),
    (qwen("tide", PORT + DAYS), CORK_2),
    (qwen("tide", PORT + END + "\ndays>\n2" + END), CORK_2),
    (qwen("tide", PORT + END + "\n" + PORT + END), CORK),
    (qwen("tide", PORT + END + "\n</function>"), CORK),
    (qwen("tide", PORT + END, "\n</function>\n</tool_call>\n</tool_call>"), CORK),
    (qwen("tide", PORT, "\n</function>"), CORK),
    (qwen('"tide"', '<parameter="port">\nCork' + END), CORK),
    (qwen("tide", "<parameter=port>\n" + PORT + END), CORK),
    (qwen("tide", PORT + END + '\n<parameter=days>\n"2"' + END), CORK_2),
    (("qwen-xml", "<tool_call>\n" + qwen("tide", PORT + END)[1]), CORK),
    (("qwen-xml", "<tool_call><function=tide><parameter=port>Cork<parameter=days>2</parameter></function></tool_call>"), CORK_2),
    (both(qwen("tide", PORT, "\n</tool_call>"), qwen("tide", PORT + END + DAYS + END)), CORK, CORK_2),
    (both(qwen("tide", PORT + END, ""), qwen("tide", PORT + END)), CORK, CORK),
    (qwen("tag", "<parameter=opts>\n{'a': True, 'b': (None, \"it's\\x21\",)}" + END), ("tag", {"opts": {"a": True, "b": [None, "it's!"]}})),
    (qwen("tag", '<parameter=opts>\n{"a": 1 "b": "c"\n"d": [1 2]}' + END), ("tag", {"opts": {"a": 1, "b": "c", "d": [1, 2]}})),
    (qwen("tide", PORT + END + END + END), CORK),
    (qwen("tide", PORT + "\n</port>" + DAYS + "\n</days>"), CORK_2),
    (qwen("tide", PORT + "\n</parameter" + DAYS + END), CORK_2),
    (qwen("tide", PORT + END + "\n<days>2</days>"), CORK_2),
    (qwen("tide", PORT + END + "\n<parameter=days\n2" + END), CORK_2),
    (qwen("tide", PORT + END + '\n<parameter name="days">\n2' + END), CORK_2),
    (qwen("tag", '<parameter=labels>\n"[\\"a\\"]"' + END), ("tag", {"labels": ["a"]})),
    (qwen("tag", "<parameter=labels>\n[“a”,, “b”]" + END), ("tag", {"labels": ["a", "b"]})),
    (("qwen-xml", f"<tool_call>\ntide>\n{PORT}{END}\n</function>\n</tool_call>"), CORK),
    (("glm", glm("tide(port)«Cork»")[1].removeprefix("<tool_call>")), CORK),
    (("gemma", gemma("tide{port:`Cork`}")[1].removeprefix("<|tool_call>")), CORK),
    (glm("save\n(path)\n«a.txt\n(text)\n«hi\n"), NOTE),
    (glm("save\n(path)\na.txt»\n(text)\n«\n«hi»\n"), NOTE),
    (glm("save(path)«a.txt)(text)«hi)"), NOTE),
    (glm("save(text)«hi\n"), ("save", {"text": "hi\n"})),
    (glm("tide(port)«Cork(days)«2»"), CORK_2),
    (glm("tide(port)«Cork»days)«2»"), CORK_2),
    (glm("tide(port«Cork»"), CORK),
    (glm("tide((port)««Cork»»"), CORK),
    (glm("tide\nport)\n«Cork»\n"), CORK),
    (glm("tag(labels)«['a', 'b']»"), ("tag", {"labels": ["a", "b"]})),
    (both(glm("tide(port)«Cork"), glm("tide(port)«Cork»")), CORK, CORK),
    (gemma("tide{days:2 port:`Cork`}"), CORK_2),
    (gemma("tide{days:2port:`Cork`}"), CORK_2),
    (gemma("tide{port:`Cork` days:2}"), CORK_2),
    (gemma("tide{port:`Cork`,days:2,}"), CORK_2),
    (gemma("tide{port:Cork,days:2}"), CORK_2),
    (gemma("tide{port:Cork`,days=2}"), CORK_2),
    (gemma("tide{port:`Cork}"), CORK),
    (gemma('tide{port:`Cork"}'), CORK),
    (gemma('tide{port:"Cork`}'), CORK),
    (gemma('tide{port:`Cork",days:2}'), CORK_2),
    (gemma("tide{port:``Cork`}"), CORK),
    (gemma("tide{port:`Cork``}"), CORK),
    (gemma("tide{port:`Cork`"), CORK),
    (gemma("tide{port:`Cork`}}"), CORK),
    (gemma("tide{port:10 Quay St, Cork`}"), ("tide", {"port": "10 Quay St, Cork"})),
    (gemma("save{path:`a.txt,text:`hi`}"), NOTE),
    (gemma('save{"path":"a.txt","text":"a\nb"}'), ("save", {"path": "a.txt", "text": "a\nb"})),
    (gemma("run{cmd:`echo `a``,quiet:True}"), ("run", {"cmd": 'echo "a"', "quiet": True})),
    (gemma("tag{labels:[`a` `b`],opts:{a:1 b:'c:d'}}"), ("tag", {"labels": ["a", "b"], "opts": {"a": 1, "b": "c:d"}})),
    (gemma("tide{{port:“Cork”}}"), CORK),
    (gemma("tide(port=`Cork`, days=2)"), CORK_2),
    (gemma("marine/tide{port:`Cork`}"), CORK),
    (("gemma", "<|tool_call>call:tide{port:`Cork`}<tool_call|>"), CORK),
    (gemma("run{cmd:`grep `TODO:` a`}"), ("run", {"cmd": 'grep "TODO:" a'})),
    (gemma("run{cmd:`f(a, b=`c`)`}"), ("run", {"cmd": 'f(a, b="c")'})),
    (gemma("tag{labels:[`a,`b,`c`],opts:{k:v`}}"), ("tag", {"labels": ["a", "b", "c"], "opts": {"k": "v"}})),
    (both(gemma("tide{port:`Cork}"), gemma("tide{port:`Cork`}")), CORK, CORK),
    (("hermes", '<tool_call>{"name": "run", "arguments": {"cmd": "a\n\tb"}}</tool_call>'), ("run", {"cmd": "a\n\tb"})),
    (("harmony", ' to=functions.run<|message|>{"cmd": "a\nb"}<|call|>'), ("run", {"cmd": "a\nb"})),
    (("hermes", f"\n{JSON}\n</tool_call>"), CORK),
    (("hermes", f"```\n[{JSON},\n{JSON}]\n```\n"), CORK, CORK),
    (("gemma", f"```json\n{JSON}\n```\n```json\n{JSON}\n```"), CORK, CORK),
    (("hermes", f"```JSON\r\n{JSON}\r\n```"), CORK),
    (("gemma", "```tool_code\ntide(port='Cork')\n```"), CORK),
    ((None, f"{JSON}\n{JSON}"), CORK, CORK),
    ((None, "tide(port='Cork', days=2)"), CORK_2),
    ((None, '[tide(port="Cork"), save(path="a.txt", text="""hi""")]'), CORK, NOTE),
]
# Each is well formed, and holds what only looks like a slip.
UNTOUCHED = [
    (qwen("save", "<parameter=text>\nWrite <parameter=path> first." + END), {"text": "Write <parameter=path> first."}),
    (qwen("save", "<parameter=text>\na\n<parameter=other>\nb" + END), {"text": "a\n<parameter=other>\nb"}),
    (qwen("save", f"<parameter=text>\na\n<parameter=path>\nb{END}\n<parameter=path>\nc{END}"), {"text": "a\n<parameter=path>\nb", "path": "c"}),
    (qwen("save", f"<parameter=text>\n<tool_call>{JSON}</tool_call>\n<tool_call>{END}"), {"text": f"<tool_call>{JSON}</tool_call>\n<tool_call>"}),
    (qwen("save", "<parameter=text>\n['a', True]" + END), {"text": "['a', True]"}),
    (qwen("save", "<parameter=text>\nEnd it with </parameter>" + END), {"text": "End it with </parameter>"}),
    (qwen("save", "<parameter=text>\n</parameter><function=tide> a" + END), {"text": "</parameter><function=tide> a"}),
    (qwen("save", "<parameter=text>\n<parameter>a</parameter>\n<path>b</path>" + END), {"text": "<parameter>a</parameter>\n<path>b</path>"}),
    (qwen("save", "<parameter=text>\na\n</text>" + END), {"text": "a\n</text>"}),
    (qwen("save", "<parameter=text>\n</tool_call>tide</function> a" + END), {"text": "</tool_call>tide</function> a"}),
    (glm("save\n(text)\n«\na\n»\n"), {"text": "\na\n"}),
    (glm("save(text)« «, ) and «.»"), {"text": " <arg_value>, </arg_key> and <arg_value>."}),
    (glm("save(text)«Use «x» here.»"), {"text": "Use <arg_value>x</arg_value> here."}),
    (gemma("save{text:`a,path:`}"), {"text": "a,path:"}),
    (gemma("save{text:``,path:`\"}`}"), {"text": "", "path": '"}'}),
    (gemma("save{xml:lang:`en`,a=b:1}"), {"xml:lang": "en", "a=b": 1}),
]
# Each has two readings, or is only an example.
TEXT = [
    qwen("tide", PORT + END + "\n<parameter=port>\nBrest" + END),
    qwen("tide", PORT + END + "," + DAYS + END),
    qwen("tide", PORT, "\n</tool_call>\nand so on"),
    qwen("tide", PORT + END + " junk", "\n</tool_call>"),
    qwen("save", "<parameter=text>\nFor example:\n" + qwen("tide", PORT + END)[1] + END),
    qwen("tide", "<parameter=days>\n2\n<parameter=other>\nx" + END),
    glm("tide(port)«Cork»«2»"),
    glm("tide(port)(Cork»"),
    ("glm", "tide"),
    ("glm", "tide tables\n"),
    ("gemma", "call:tide is its name."),
    glm("tide(port)«Cork»other)«2»"),
    glm("tide(port)«Corkdays)«2»"),
    glm("tide(port)«Cork(other)«2»"),
    glm("tide(port)«Cork» junk"),
    glm("tideother)«2»"),
    glm("tide«Cork»"),
    gemma("tide{port:`Cork,days:2}"),
    gemma("tide{port:Cork days:2}"),
    gemma("tide{port:`Cork,other:`x`}"),
    gemma("tide{days:two}"),
    gemma("tide{port:`Cork` other:`x`}"),
    gemma("tide{port:Cork other:x}"),
    gemma("tide{port:`Cork`,port:`Brest`}"),
    gemma("save{text:hi, there: you`}"),
    gemma("run{cmd:`echo `a`}"),
    gemma("tag{labels:[a, b`]}"),
    ("hermes", f"For example: {JSON}"),
    ("hermes", f"{JSON} is an example."),
    ("hermes", f"```json\n{JSON}\n```\nThat is how."),
    ("hermes", JSON.replace("tide", "other")),
    ("hermes", JSON[:-1]),
    ("hermes", '{"name": "tide"}'),
    ("hermes", '{"name": "tide", "description": "Tides.", "parameters": {}}'),
    (None, '```python\ntide(port="Cork")\n```'),
    (None, 'tide(port="Cork") gives the tide.'),
    (None, "tide(port=city)"),
    (None, 'tide("Cork")'),
    (None, 'tide(port="Cork") or tide(port="Brest")'),
    (None, 'tide(port="Saint " + "Malo")'),
    (None, 'tide(port="Cork", "Brest")'),
    (None, 'tide(port="Cork", port="Brest")'),
    (None, "tide(days=(2))"),
    (None, "tide tables"),
    (None, "[1, 2]"),
    ("llama3", '<|python_tag|>print(end="")'),
]
# fmt: on


@pytest.mark.parametrize(
    ("written", "calls"), [(row[0], list(row[1:])) for row in REPAIRED], ids=str
)
def test_a_slip_with_one_reading_is_repaired_and_counted(written, calls):
    format, output = Format(None, written[0]), written[1]
    events, repairs = every_split(format, output)
    assert (calls_in(events), text_of(events, Content)) == (calls, "")
    assert repairs > 0
    parser = TextParser(format, TOOLS, deltas=True)
    assert CallAborted() not in parser.feed(output) + parser.finish()


@pytest.mark.parametrize(("written", "arguments"), UNTOUCHED, ids=str)
def test_a_well_formed_call_needs_no_repair(written, arguments):
    events, repairs = every_split(Format(None, written[0]), written[1])
    assert (calls_in(events), len(events), repairs) == ([("save", arguments)], 1, 0)


@pytest.mark.parametrize(("calls", "output"), TEXT)
def test_anything_else_stays_text(calls, output):
    format = Format(None, calls)
    events, repairs = every_split(format, output)
    for marker in format.control:
        output = output.replace(marker, "")
    assert (events, repairs) == ([Content(output)], 0)


def test_a_name_that_two_tools_end_stays_text():
    events, _ = every_split(Format(None, "gemma"), gemma("a:b:c{}")[1], {"b:c": {}, "c": {}})
    assert events == [Content("call:a:b:c{}")]


def test_an_untagged_call_that_is_cut_stays_text():
    parser = TextParser(Format(None, "hermes"), TOOLS)
    assert parser.feed(JSON) + parser.finish(cut=True) == [Content(JSON)]
