"""The output rules, as one table for all families. Text between « and » is spelled out."""

# ruff: noqa: E501

import pytest

from parsers import CALL_FORMATS, REASONING_FORMATS, Call, Format, Opening, TextParser, merge
from parsers import Content as C
from parsers import Reasoning as R
from tests.parsers.harness import EOS, PAD, TOOLS, Harness, vocabulary_for


def row(name, output, *events, tools=TOOLS, opening=Opening.TURN, cut=False, tokenless=()):
    return name, (output, list(events), tools, opening, cut, tokenless)


def text(name, output, **options):
    """A row whose output is content, unchanged."""
    return row(name, output, C(output.replace("«", "").replace("»", "")), **options)


def note(arguments):
    return Call("note", arguments)


PING = Call("ping", "{}")
HI = note('{"text": "hi"}')

NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
TO_NOTE = "<|channel|>commentary to=functions.note"
LONG = '{"text": "' + "x" * 300 + '"}'

PING_BLOCK = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
NOTE_HEAD = '<tool_call>{"name": "note", "arguments": '
XML_HEAD = "<tool_call>\n<function=note>\n<parameter=text>\n"
XML_TAIL = "\n</parameter>\n</function>\n</tool_call>"
GLM_HEAD = "<tool_call>note<arg_key>text</arg_key><arg_value>"
Q = '<|"|>'
SECTION, SECTION_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
BEGIN, SEP, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
R1_NOTE = f'{BEGIN}function{SEP}note\n```json\n{{"text": "hi"}}\n```{END}'
PING_JSON = '{"name": "ping", "arguments": {}}'
M3, MUSE = "]<]minimax[>[", "<|eom|><|start|>assistant"


def k3(output):
    return output.replace("(", "<|open|>").replace(")", "<|close|>").replace(";", "<|sep|>")


# fmt: off
TABLE = {
    Format(): [
        text("untouched", "\n <think>a</think> <tool_call>{}</tool_call> <|2|> \n"),
        row("control tokens are not text", "a<|pad|>b<|eos|>c", C("ab")),
    ],
    Format("harmony", "harmony"): [
        row("a turn", f"{THOUGHT}a{NEXT}{FINAL}b<|return|>", R("a"), C("b")),
        row("one field's messages are joined", f"{THOUGHT}a{NEXT}{FINAL}b{NEXT}{THOUGHT}c",
            R("a"), C("b"), R("\n\nc")),
        row("a blank body is kept", f"{FINAL} \n<|return|>", C(" \n")),
        row("space between messages", f"\n{THOUGHT}a<|end|>\n <|start|>assistant\n{FINAL}b<|end|> ",
            R("a"), C("b")),
        row("an empty channel", "<|channel|><|message|>a", R("a")),
        row("a channel's leading word", "<|channel|> final json<|message|>1", C("1")),
        row("a longer word is another channel", "<|channel|>finalize<|message|>a", R("a")),
        row("the channel in the role's place", "<|start|>analysis<|message|>a", R("a")),
        row("doubled markers", f"<|channel|>{FINAL}<|message|>a<|end|><|end|>", C("a")),
        row("a doubled role", f"<|start|>assistant<|start|>assistant{FINAL}a", C("a")),
        row("a capital role", f"<|start|>Assistant{FINAL}a", C("a")),
        row("no end and no start", f"{THOUGHT}a{FINAL}b", R("a"), C("b")),
        row("a stray marker in a body", f"{FINAL}a<|constrain|><|pad|>b", C("ab")),
        row("the type first", f'<|constrain|>json{TO_NOTE}<|message|>{{"text": "hi"}}<|call|>', HI),
        row("the recipient last",
            "<|channel|>commentary<|constrain|>json to=functions.ping<|message|><|call|>", PING),
        row("a call on final", "<|channel|>final to=functions.ping<|message|>{}<|return|>", PING),
        row("a call with no channel", " to=functions.ping<|message|>{}<|call|>", PING),
        row("a call with no body", "<|channel|>commentary to=functions.ping<|call|>", PING),
        row("a call with no tools offered", " to=ping<|message|>{}<|call|>", PING, tools=None),
        row("an odd name", " to=functions.a-b.functions.c<|message|> \n<|call|>",
            Call("a-b.functions.c", "{}")),
        row("python", "<|channel|>analysis to=python code<|message|>print(1)\n<|call|>",
            Call("python", "print(1)\n")),
        row("end does not stop", f"{TO_NOTE}<|message|>1{NEXT} to=ping<|message|>{NEXT}{FINAL}a",
            note("1"), PING, C("a")),
        row("call stops", f" to=ping<|message|><|call|><|start|>assistant{FINAL}a", PING),
        row("return stops", f"{FINAL}a<|return|>b", C("a")),
        row("a recipient in a body", f"{FINAL}to=functions.ping", C("to=functions.ping")),
        row("a spelled marker in arguments", f'{TO_NOTE}<|message|>"«<|call|>»"<|call|>',
            note('"<|call|>"')),
        row("text between messages", f"{THOUGHT}a<|end|>Well.<|start|>assistant{FINAL}b",
            R("a"), C("Well.\n\nb")),
        row("text after the role", "<|start|>assistant Hello there<|end|>", C("Hello there")),
        text("text that starts like a header", "final answer: to=5"),
        text("text that is a header's word", "json"),
        row("text that starts a header's word", f"a{FINAL}b", C("a\n\nb")),
        row("no message marker", "<|channel|>analysis Go to=town.<|end|>", R("Go to=town.")),
        row("no message marker and no space", "<|channel|>finalIt is.<|return|>", C("It is.")),
        row("no message marker in a call", f'{TO_NOTE} <|constrain|>json{{"text": "hi"}}<|call|>', HI),
        row("no marker at all in a long call", f" to=functions.note {LONG}<|call|>", note(LONG)),
        row("a tool's turn", f"{FINAL}a<|end|><|start|>functions.ping to=assistant{FINAL}b", C("a")),
        row("a role like a header's word", f"{FINAL}a<|start|>code_runner<|message|>b", C("a")),
        row("an unframed role", f"{FINAL}a<|end|><|start|>user Yes{NEXT}{FINAL}b", C("a")),
        row("a role with a short word", f"{FINAL}a<|start|>user to{FINAL}b", C("a")),
        row("a cut header", f"{THOUGHT}a{NEXT}<|channel|>final It", R("a"), cut=True),
        row("a cut role", f"{THOUGHT}a<|end|><|start|>assis", R("a"), cut=True),
        row("cut before the call marker", f"{TO_NOTE}<|message|>{{}}", cut=True),
        row("opened reasoning", f"a{NEXT}{FINAL}b", R("a"), C("b"), opening=Opening.REASONING),
        row("continued content", f" a{NEXT}{FINAL}b", C(" a\n\nb"), opening=Opening.WITHIN_CONTENT),
    ],
    Format("think"): [
        row("a turn", " <think>\n a\n\n b \n</think>\n\n c \n", R("a\n\n b"), C("c \n")),
        row("empty reasoning", "<think>\n\n</think>\n\na", C("a")),
        text("a late open", "So <think>a</think> b"),
        text("a spelled open", "«<think>»a</think>b"),
        row("a spelled open where there is no token", "<think>a</think>b", R("a"), C("b"),
            tokenless=("<think>", "</think>")),
        row("an open within reasoning", "<think>a <think>b</think>c", R("a <think>b"), C("c")),
        row("a second block", "<think>a</think><think>b</think>", R("a"), C("<think>b</think>")),
        row("a near miss", "<think>«</thin </<</think>»a", R("</thin </<"), C("a")),
        row("a cut close is flushed", "<think>a «</thi»", R("a </thi"), cut=True),
        row("opened", "\n<think>\na</think>b", R("a"), C("b"), opening=Opening.REASONING),
        row("closed at once", "</think>a", C("a"), opening=Opening.REASONING),
        row("switched off", "\na</think>", C("a</think>"), opening=Opening.ANSWER),
        row("continued reasoning", " a</think> b", R(" a"), C("b"), opening=Opening.WITHIN_REASONING),
        text("continued content", " <think>a", opening=Opening.WITHIN_CONTENT),
    ],
    Format("think", "hermes"): [
        row("space around calls", f"a\n\n{PING_BLOCK}\n{PING_BLOCK}\n\nb\n", C("a"), PING, PING, C("b\n")),
        row("arguments first", '<tool_call>{"arguments": {"text": "hi"}, "name": "note"}</tool_call>', HI),
        row("parameters", '<tool_call>{"name": "note", "parameters": {"text": "hi"}}</tool_call>', HI),
        row("no arguments", '<tool_call>{"name": "ping"}</tool_call>', PING),
        row("null arguments", '<tool_call>{"name": "ping", "arguments": null}</tool_call>', PING),
        row("blank arguments", '<tool_call>{"name": "ping", "arguments": ""}</tool_call>', PING),
        row("a tool that was not offered", '<tool_call>{"name": "x"}</tool_call>', Call("x", "{}")),
        row("numbers stay as written", NOTE_HEAD + '{"a":1.10,"b":1e999}}</tool_call>',
            note('{"a":1.10,"b":1e999}')),
        row("a name among the arguments", NOTE_HEAD + '{"name": "x"}}</tool_call>', note('{"name": "x"}')),
        row("invalid arguments", NOTE_HEAD + '{"a": [1,2}}</tool_call>', note('{"a": [1,2}')),
        row("invalid arguments first", '<tool_call>{"arguments": {a: 1}, "name": "note"}</tool_call>',
            note("{a: 1}")),
        row("an unclosed string", NOTE_HEAD + '{"a": "b}}\n</tool_call>', note('{"a": "b}')),
        row("a brace too few", NOTE_HEAD + '{"text": "hi"}</tool_call>', HI),
        row("a brace too many", NOTE_HEAD + '{"text": "hi"}}}</tool_call>', HI),
        row("half a surrogate pair", NOTE_HEAD + r'"\ud83d"}</tool_call>', note("\ufffd")),
        row("tags in a string", NOTE_HEAD + r'{"a": "\"</tool_call><tool_call></think>\\"}}</tool_call>',
            note(r'{"a": "\"</tool_call><tool_call></think>\\"}')),
        row("no close between calls", '<tool_call>{"name": "ping"}\n' + PING_BLOCK, PING, PING),
        text("no close and half the JSON", NOTE_HEAD + '{"a": 1'),
        text("no name", 'a\n<tool_call>\n{"arguments": {}}\n</tool_call>\nb'),
        text("a bare name", "<tool_call>{\"name\": ping}</tool_call>"),
        text("single quotes", "<tool_call>{'name': 'ping'}</tool_call>"),
        text("a name that is no string", '<tool_call>{"name": 3}</tool_call>'),
        text("an empty block", "<tool_call></tool_call>"),
        text("a lone close", "a </tool_call> b"),
        text("a spelled block", f"«{PING_BLOCK}»"),
        text("no tools", f"a\n{PING_BLOCK}\n", tools=None),
        row("a mention, then a call", f"Use <tool_call>:\n{PING_BLOCK}", C("Use <tool_call>:"), PING),
        row("a cut call", f'a\n\n{NOTE_HEAD}{{"te', C("a"), cut=True),
        row("a cut second call", f"{PING_BLOCK}\n{NOTE_HEAD}", PING, cut=True),
        row("cut before the close", '<tool_call>{"name": "ping"}', cut=True),
        row("a call ends closed reasoning", f"<think>a\n{PING_BLOCK}\n</think>\n\n", R("a"), PING),
        row("two calls end reasoning", f"<think>a {PING_BLOCK}\n{PING_BLOCK}\n", R("a"), PING, PING),
        row("an unclosed call ends reasoning", '<think><tool_call>{"name": "ping"}</think>', PING),
        row("a draft, then thought, then a call", f"<think>{PING_BLOCK} a {PING_BLOCK}",
            R(f"{PING_BLOCK} a"), PING),
        row("a draft, then an answer", f"<think>a {PING_BLOCK}\n</think>b", R(f"a {PING_BLOCK}"), C("b")),
        row("a draft, then the limit", f"<think>a {PING_BLOCK}", R(f"a {PING_BLOCK}"), cut=True),
        row("a cut draft", '<think>a <tool_call>{"na', R('a <tool_call>{"na'), cut=True),
        row("a draft with no tools", f"<think>{PING_BLOCK}", R(PING_BLOCK), tools=None),
        row("the close wins in a draft", '<think><tool_call>{"a</think>b', R('<tool_call>{"a'), C("b")),
    ],
    Format(None, "hermes"): [
        text("space is kept without a call", "\n a \n"),
        row("a call", f"\n{PING_BLOCK}<|im_end|>a", PING),
    ],
    Format("gemma", "gemma"): [
        row("a turn", "<|channel>thought\na\n<channel|>b<turn|>", R("a"), C("b")),
        row("an empty thought", "<|channel>thought<channel|>a", C("a"), opening=Opening.ANSWER),
        row("no label", "<|channel>thoughts vary<channel|>a", R("thoughts vary"), C("a")),
        row("a thought that starts like the label", "<|channel>though<channel|>", R("though")),
        row("a cut label", "<|channel>thou", cut=True),
        row("opened", "thought so<channel|>a", R("thought so"), C("a"), opening=Opening.REASONING),
        row("opened twice", "<|channel>thought\na<channel|>", R("a"), opening=Opening.REASONING),
        row("an extra empty block", "a<|channel>thought\n<channel|><turn|>", C("a")),
        row("a thought after content", "a<|channel>thought\nb<channel|>c", C("a"), R("b"), C("c")),
        text("the label as an answer", "thought"),
        row("stray markers", f"<channel|>a{Q}b<tool_call|>c", C("abc")),
        text("spelled markers", f"Use «<|channel> <channel|> <|tool_call> {Q} <turn|>»."),
        row("a spelled close", "<|channel>thought\na«<channel|>»b", R("a"), C("b")),
        row("nested values",
            f"<|tool_call>call:note{{a:{{b c:[1,-2.5e3,{Q}x{Q},{{d:true}}]}},e:[]}}<tool_call|>",
            note('{"a":{"b c":[1,-2.5e3,"x",{"d":true}]},"e":[]}')),
        row("None, as the template writes null", f"<|tool_call>call:note{{None:None,a:[{Q}None{Q},None]}}",
            note('{"None":null,"a":["None",null]}')),
        row("quoted keys", f"<|tool_call>call:note{{{Q}a,b{Q}:{Q}{Q}}}<tool_call|>", note('{"a,b":""}')),
        row("JSON", '<|tool_call>call:note{"text": "a,b:c"}<tool_call|>', note('{"text": "a,b:c"}')),
        row("spelled markers in a string", f"<|tool_call>call:note{{a:{Q}«<tool_call|>{Q}»{Q}}}<tool_call|>",
            note(r'{"a":"<tool_call|><|\"|>"}')),
        row("two calls", "a\n<|tool_call>call:ping{}<tool_call|><|tool_call>call:ping<tool_call|>"
            "<|tool_response>b", C("a"), PING, PING),
        row("invalid arguments", "<|tool_call>call:note{a:b c}<tool_call|>", note("{a:b c}")),
        row("an unclosed string", f"<|tool_call>call:note{{a:{Q}b}}<tool_call|>", note('{a:"b}')),
        row("no call", "<|tool_call>some words<tool_call|>", C("some words")),
        row("a call ends reasoning", "<|channel>thought\na\n<|tool_call>call:ping{}<tool_call|>", R("a"), PING),
        row("a draft", "<|channel>thought\n<|tool_call>call:ping{}<tool_call|><channel|>a",
            R("call:ping{}"), C("a")),
    ],
    Format("think", "qwen-xml"): [
        row("a turn", f"a\n</think>\n\nb\n\n{XML_HEAD}hi{XML_TAIL}<|im_end|>", R("a"), C("b"), HI,
            opening=Opening.REASONING),
        row("types come from the schema",
            f"{XML_HEAD}12\n</parameter>\n<parameter=count>\n12\n</parameter>\n<parameter=urgent>\nTrue"
            f'\n</parameter>\n<parameter=tags>\n["a"]{XML_TAIL}',
            note('{"text": "12", "count": 12, "urgent": true, "tags": ["a"]}')),
        row("a value keeps its space", f"{XML_HEAD}\n  a\n{XML_TAIL}", note(r'{"text": "\n  a\n"}')),
        row("an empty value", XML_HEAD + XML_TAIL, note('{"text": ""}')),
        row("tags in a value", f"{XML_HEAD}</parameter> a </tool_call> <parameter=b>{XML_TAIL}",
            note('{"text": "</parameter> a </tool_call> <parameter=b>"}')),
        row("no parameters", "<tool_call><function=ping></function></tool_call>" * 2, PING, PING),
        row("no outer tag", "a\n<function=ping>\n</function>\n</tool_call>", C("a"), PING),
        row("no last parameter tag", f"{XML_HEAD}hi\n</function>\n</tool_call>", HI),
        row("no close", f"{XML_HEAD}hi\n</parameter>\n</function>", HI),
        row("JSON", PING_BLOCK, PING),
        text("a broken key", "<tool_call><function=note><parameter=text\nhi</function></tool_call>"),
        text("another function", "Write <function=f></function>."),
        text("half a call", f"{XML_HEAD}hi"),
        row("a cut call", f"a\n{XML_HEAD}hi\n</parameter>", C("a"), cut=True),
        row("a call ends reasoning", f"<think>a\n{XML_HEAD}hi{XML_TAIL}", R("a"), HI),
    ],
    Format("think", "glm"): [
        row("4.6", "\n<think>a</think>\n<tool_call>note\n<arg_key>text</arg_key>\n<arg_value>hi"
            "</arg_value>\n</tool_call><|observation|>b", R("a"), HI),
        row("4.7", f"a</think>{GLM_HEAD}7</arg_value><arg_key>count</arg_key><arg_value>7</arg_value>"
            "</tool_call>", R("a"), note('{"text": "7", "count": 7}'), opening=Opening.REASONING),
        row("no arguments", "<tool_call>ping</tool_call><tool_call>ping\n</tool_call>", PING, PING),
        row("a raw value", f'{GLM_HEAD} "</tool_call>\n</arg_value>', note(r'{"text": " \"</tool_call>\n"}')),
        row("the user's turn stops", "a<|user|>b", C("a")),
        text("a key with no value", "<tool_call>note<arg_key>text</arg_key></tool_call>"),
        text("a word that is no tool", "<tool_call>word</tool_call>"),
        text("half a call", f"{GLM_HEAD}hi"),
        row("a cut call", f"{GLM_HEAD}hi</arg_value>", cut=True),
    ],
    Format("think", "deepseek-r1"): [
        row("a turn", f"a</think>\n\n{SECTION}{R1_NOTE}\n{R1_NOTE}{SECTION_END}<｜end▁of▁sentence｜>",
            R("a"), HI, HI, opening=Opening.REASONING),
        row("a distill has no tokens for these", f"{SECTION}{R1_NOTE}{SECTION_END}", HI,
            tokenless=(SECTION, SECTION_END, BEGIN, SEP, END)),
        row("a fence in a string", f'{BEGIN}function{SEP}note```json\n["```"]```{END}', note('["```"]')),
        row("a cut second call", f"{SECTION}{R1_NOTE}\n{BEGIN}function{SEP}no", HI, cut=True),
    ],
    Format("think", "deepseek-v3"): [
        row("two calls", f'a{SECTION}{BEGIN}note{SEP}{{"text": "hi"}}{END}{BEGIN}ping{SEP}{END}{SECTION_END}',
            C("a"), HI, PING, opening=Opening.ANSWER),
        row("a tool named function", f"{BEGIN}function{SEP}{{}}{END}", Call("function", "{}")),
        row("invalid arguments", f"{BEGIN}note{SEP}{{a{END}", note("{a")),
        row("no close", f"{SECTION}{BEGIN}ping{SEP}{{}}", PING),
        row("no separator", f"{BEGIN}some words{END}", C("some words")),
        row("no close and half the JSON", f"{BEGIN}note{SEP}{{", C("note{")),
        row("no call", f"{SECTION}words{SECTION_END}", C("words")),
    ],
    Format(None, "llama3"): [
        row("a call", '\n{"name": "note", "parameters": {"text": "hi"}}<|eot_id|>', HI),
        row("a typed call", '{"type": "function", "name": "ping", "parameters": {}}', PING),
        row("two calls", '{"name": "ping"}; {"name": "ping"}\n{"name": "ping"}', PING, PING, PING),
        row("a tagged call", '<|python_tag|>{"name": "x", "parameters": {}}<|eom_id|>', Call("x", "{}")),
        row("a builtin", '<|python_tag|>brave_search.call(query="a "b", c", n=2)<|eom_id|>',
            Call("brave_search", r'{"query": "a \"b\", c", "n": 2}')),
        row("invalid arguments", '{"name": "note", "parameters": {a: 1}}', note("{a: 1}")),
        row("a builtin with no keywords", '<|python_tag|>f.call("a")', Call("f", '"a"')),
        text("an object that only starts like a call", '{"type": "function", "a": 1} b'),
        row("code", "<|python_tag|>print(1)", C("print(1)")),
        text("a JSON answer", '{"name": "Ada", "parameters": {}}'),
        text("a cut JSON answer", '{"name": "Ada", "ag', cut=True),
        text("a quoted call", 'Send {"name": "ping", "parameters": {}}'),
        text("no tools", '{"name": "ping", "parameters": {}}', tools=None),
        row("a cut call", '{"name": "note", "parameters": {"te', cut=True),
    ],
    Format("mistral", "mistral"): [
        row("a turn", '[THINK]a[/THINK]b[TOOL_CALLS]note[ARGS]{"text": "hi"}[TOOL_CALLS]ping[ARGS]</s>',
            R("a"), C("b"), HI, PING),
        row("text after a call", "[TOOL_CALLS]ping[ARGS]{}\na", PING, C("a")),
        row("invalid arguments", "[TOOL_CALLS]note[ARGS]{a}}[TOOL_CALLS]ping{}", note("{a}}"), PING),
        row("no call", "[TOOL_CALLS]some words", C("some words")),
        row("whole at the limit", "[TOOL_CALLS]ping[ARGS]{}", PING, cut=True),
        row("a cut call", '[TOOL_CALLS]note[ARGS]{"te', cut=True),
        text("spelled markers", "usage: x «[ARGS] [TOOL_CALLS]»"),
    ],
    Format(None, "mistral-small"): [
        row("an id", '[TOOL_CALLS]note[CALL_ID]a1b2c3d4e[ARGS]{"text": "hi"}', HI),
    ],
    Format(None, "mistral-nemo"): [
        row("an array", '[TOOL_CALLS] [{"name": "note", "arguments": {"text": "hi"}, "id": "a1b2c3d4e"}, '
            '{"name": "ping", "arguments": {}}]</s>', HI, PING),
        row("invalid arguments", '[TOOL_CALLS][{"name": "note", "arguments": {"a": [1}, "id": "x"}]',
            note('{"a": [1}')),
        row("a cut second call", '[TOOL_CALLS][{"name": "ping"}, {"name": "no', PING, cut=True),
        row("no name", '[TOOL_CALLS][{"a": 1}]', C('[{"a": 1}]')),
        row("no call", "[TOOL_CALLS][1, 2]", C("[1, 2]")),
        text("a later version's marker is text", "usage: x [ARGS]", tokenless=("[ARGS]", "[CALL_ID]")),
    ],
    Format("seed", "seed"): [
        row("a turn", "<seed:think>a</seed:think>\n<seed:tool_call>\n<function=note>\n<parameter=text>hi"
            "</parameter>\n</function>\n</seed:tool_call>", R("a"), HI),
        row("Python's values", "<function=note><parameter=text>\n</parameter><parameter=tags>['a', None]"
            "</parameter></function>", note(r'{"text": "\n", "tags": ["a", null]}')),
    ],
    Format("hunyuan", "hunyuan"): [
        row("a turn", "<think>a</think>b<tool_calls>\n<tool_call>ping<tool_sep>\n</tool_call>\n<tool_call>note"
            "<tool_sep>\n<arg_key>text</arg_key>\n<arg_value>hi</arg_value>\n</tool_call>\n</tool_calls>"
            .replace(">", ":opensource>"), R("a"), C("b"), PING, HI),
    ],
    Format("k2-horizon", "k2-horizon"): [
        row("a turn", "<ifm|think_fast>a</ifm|think><ifm|tool_calls>\n<ifm|tool_call>note\n<ifm|arg_key>text"
            "</ifm|arg_key>\n<ifm|arg_type>string</ifm|arg_type>\n<ifm|arg_value>hi</ifm|arg_value>\n"
            "</ifm|tool_call>\n</ifm|tool_calls>", R("a"), HI),
        row("JSON", '<ifm|tool_calls><ifm|tool_call>{"name": "ping"}</ifm|tool_call></ifm|tool_calls>', PING),
    ],
    Format("think", "deepseek-v3.2"): [
        row("the written type wins", '<~function_calls>\n<~invoke name="note">\n<~parameter name="a" string="true">1'
            '</~parameter>\n<~parameter name="b" string="false">[1]</~parameter>\n</~invoke>\n<~invoke name="ping">'
            '\n</~invoke>\n</~function_calls>'.replace("~", "｜DSML｜"), note('{"a": "1", "b": [1]}'), PING),
        text("spelled", '«<｜DSML｜invoke name="ping"></｜DSML｜invoke>»'),
    ],
    Format("think", "deepseek-v4"): [
        row("no type", 'a\n\n<~tool_calls>\n<~invoke name="note">\n<~parameter name="text">hi</~parameter>\n'
            "</~invoke>\n</~tool_calls>".replace("~", "｜DSML｜"), C("a"), HI),
    ],
    Format("think", "minimax-m1"): [
        row("two calls", f'<tool_calls>\n{PING_JSON}\n{PING_JSON}\n</tool_calls>', PING, PING),
    ],
    Format("think", "minimax-m2"): [
        row("two calls", '<minimax:tool_call>\n<invoke name="note">\n<parameter name="text">hi</parameter>\n'
            '</invoke>\n<invoke name="ping">\n</invoke>\n</minimax:tool_call>[e~[a', HI, PING),
        text("other XML", '<invoke name="other"></invoke>'),
    ],
    Format("minimax-m3", "minimax-m3"): [
        row("nested values", '</mm:think>~<tool_call>\n~<invoke name="note">~<text><b>1</b>~</text>~<tags>~<item>~<a>1'
            "~</a>~</item>~<item>b~</item>~</tags>~</invoke>\n~</tool_call>".replace("~", M3),
            note('{"text": "<b>1</b>", "tags": [{"a": 1}, "b"]}')),
        row("empty values", '~<tool_call>~<invoke name="note">~<text>~</text>~<tags>~</tags>~</invoke>'.replace("~", M3),
            note('{"text": "", "tags": []}')),
    ],
    Format("muse", "muse"): [
        row("a turn", f" to=self<|message|>a{MUSE} to=commentary<|message|>b{MUSE} to=ping<|message|><atem:function_calls>"
            '\n<atem:invoke name="ping">\n</atem:invoke>\n</atem:function_calls><|eot|>', R("a"), C("b"), PING),
        row("an answer", " to=user<|message|>a<|eot|>", C("a")),
        text("no header", "Plain words, to=self"),
        row("a cut header", f" to=self<|message|>a{MUSE} to=us", R("a"), cut=True),
    ],
    Format("think", "minicpm5"): [
        row("CDATA", '<function name="note"><param name="text"><![CDATA[a</param></function>]]></param>'
            '<param name="urgent">True</param></function>', note('{"text": "a</param></function>", "urgent": true}')),
        row("a value that starts like it", '<function name="note"><param name="text"><![if]></param></function>',
            note('{"text": "<![if]>"}')),
    ],
    Format("think", "kimi-k2"): [
        row("two calls", 'a<|tool_calls_section_begin|><|tool_call_begin|>functions.note:0<|tool_call_argument_begin|>'
            '{"text": "hi"}<|tool_call_end|><|tool_call_begin|>ping:12<|tool_call_argument_begin|>{}<|tool_call_end|>'
            "<|tool_calls_section_end|>", C("a"), HI, PING),
    ],
    Format("kimi-k3", "kimi-k3"): [
        row("a turn", k3('a)think;(response;b)response;(tools;(call tool="note" index="1";(argument key="a" '
            'type="string";1)argument;)call;)tools;)message;'), R("a"), C("b"), note('{"a": "1"}'), opening=Opening.REASONING),
        row("reasoning left open", k3("(think;a(response;b)response;)message;"), R("a"), C("b")),
        row("a cut marker", k3("(response;a)") + "«resp»", C("a"), cut=True),
        text("spelled", "«<|open|>think<|sep|>»"),
    ],
    Format("solar", "solar"): [
        row("a turn", "<|think|>a<|end|><|begin|>assistant<|content|>b<|end|><|begin|>assistant<|tool_calls|>"
            "<|tool_call:begin|>x1<|tool_call:name|>ping<|tool_call:args|>{}<|tool_call:end|><|calls|>c", R("a"), C("b"), PING),
    ],
    Format("inkling", "inkling"): [
        row("a turn", "<|content_thinking|>a~<|content_text|>b~<|content_thinking|>c~note<|content_invoke_tool_json|>"
            '{"name":"note","args":{"text": "hi"}}<|end_message|>'.replace("~", "<|end_message|><|message_model|>"),
            R("a"), C("b"), R("\n\nc"), HI),
        row("a call first", 'ping<|content_invoke_tool_json|>{"name":"ping","args":{}}<|end_message|>', PING),
    ],
    Format("cohere", "cohere"): [
        row("an answer", "<|START_THINKING|>a<|END_THINKING|><|START_RESPONSE|>b<|END_RESPONSE|>", R("a"), C("b")),
        row("a call", '<|START_ACTION|>[\n    {"tool_call_id": "0", "tool_name": "ping", "parameters": {}}\n]<|END_ACTION|>', PING),
    ],
    Format(None, "command-r"): [
        row("a call", 'a\nAction:\n```json\n[\n    {\n        "tool_name": "ping",\n        "parameters": {}\n    }\n]```', C("a"), PING),
        text("the word", "Action: [none] yet."),
    ],
    Format("think", "nemotron-v2"): [row("two calls", f"<TOOLCALL>[{PING_JSON}, {PING_JSON}]</TOOLCALL>", PING, PING)],
    Format("apriel", "apriel"): [
        row("an answer", "Here are my reasoning steps:\na\n[BEGIN FINAL RESPONSE]\nb[END FINAL RESPONSE]", R("a"), C("b")),
        row("a call", f"a\n[BEGIN FINAL RESPONSE]\n<tool_calls>[{PING_JSON}]</tool_calls>", R("a"), PING, opening=Opening.REASONING),
    ],
    Format("apertus", "apertus"): [
        row("a turn", '<|inner_prefix|>a<|inner_suffix|><|tools_prefix|>[{"note": {"text": "hi"}}, {"ping": {}}]'
            "<|tools_suffix|>b", R("a"), HI, PING),
    ],
    Format(None, "firefunction"): [
        row("a call", f"a functools[{PING_JSON}]", C("a"), PING),
        text("code", 'functools[{"a": 1}]'),
    ],
    Format(None, "functionary-v3.1"): [row("a call", 'a<function=note>{"text": "hi"}</function><|eom_id|>', C("a"), HI)],
    Format(None, "functionary-v3.2"): [
        row("two calls", 'note\n{"text": "hi"}>>>ping\n{}', HI, PING),
        row("an answer and a call", "all\nInstall\n>>> ping()\n>>>ping\n{}", C("Install\n>>> ping()"), PING),
        row("no tools", "all\na", C("a"), tools=None),
    ],
    Format(None, "gigachat-3"): [row("a call", f"a<|message_sep|>\n\nfunction call<|role_sep|>\n{PING_JSON}", C("a"), PING)],
    Format(None, "gigachat-3.1"): [row("a call", f"a<|function_call|>{PING_JSON}", C("a"), PING)],
    Format("think", "granite"): [
        row("a call", f"<|tool_call|>[{PING_JSON}]", PING),
        row("the tag in an answer", "<think>a</think><response>b</response> c</response>\n", R("a"), C("b</response> c")),
        text("XML, with no reasoning", "<response>a</response>"),
    ],
    Format("think", "lfm2"): [
        row("two calls", "<|tool_call_start|>[note(text='a\\nb', tags=[True, {'a': None}]), ping()]<|tool_call_end|>a",
            note(r'{"text":"a\nb","tags":[true, {"a": null}]}'), PING, C("a")),
        row("quotes are not escaped", '<|tool_call_start|>[note(text="print("a"), "b"", count=1)]<|tool_call_end|>',
            note(r'{"text":"print(\"a\"), \"b\"","count":1}')),
        row("JSON", f"<|tool_call_start|>[{PING_JSON}]<|tool_call_end|>", PING),
    ],
}
# fmt: on


@pytest.mark.parametrize(
    ("format", "output", "events", "tools", "opening", "cut", "tokenless"),
    [
        pytest.param(format, *fields, id=f"{format.reasoning}+{format.calls}: {name}")
        for format, rows in TABLE.items()
        for name, fields in rows
    ],
)
def test_row(format, output, events, tools, opening, cut, tokenless):
    vocabulary = vocabulary_for(format, tokenless=tokenless)
    harness = Harness(format, vocabulary, tools, opening)
    assert harness.every_way(vocabulary.encode(output), cut) == events

    if not tokenless and "«" not in output and PAD not in output:  # plain text can say the same
        for split in range(len(output)):
            parser = TextParser(format, tools, opening, stops=[EOS])
            halves = parser.feed(output[:split]) + parser.feed(output[split:])
            assert merge(halves + parser.finish(cut)) == events


def test_every_format_has_rows():
    assert {format.reasoning for format in TABLE} == {None, *REASONING_FORMATS}
    assert {format.calls for format in TABLE} == {None, *CALL_FORMATS}
