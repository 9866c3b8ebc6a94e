"""Whatever a call format's grammar allows, its parser reads as a valid call."""

import json

import jsonschema
import pytest

from parsers import CALL_FORMATS, Call, CallFormat, write_call
from parsers.syntax import CallSyntax, Slot, around
from parsers.writing import fill
from runner.errors import InvalidRequest
from runner.prompts.grammar.strings import FORMATS
from tests.parsers.test_conformance import MUSE, k3
from tests.support.generation import closed, fake_model, play, tool
from tests.support.schemas import SCHEMAS
from tutti_proto import generation_pb2 as pb

OBJECTS = {name: schema for name, schema in SCHEMAS.items() if schema.get("type") == "object"}
OBJECTS["formats"] = closed(
    **{name: {"type": "string", "format": name, "maxLength": 40} for name in FORMATS}
)
NOT_JSON = ("gemma", "qwen-xml", "glm", "lfm2", "minimax-m3", "deepseek-v4")
TRIP = closed(city={"enum": ["Oslo"]}, days={"const": 2})
ARGUMENTS = '{"city": "CITY", "days": 2}'
DEEPSEEK = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
# Each family's call as its template writes it, what parts two of them, and what surrounds all.
WRITTEN = {
    "harmony": (
        f"<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{ARGUMENTS}",
        "<|end|><|start|>assistant",
    ),
    "hermes": (f'<tool_call>\n{{"name": "NAME", "arguments": {ARGUMENTS}}}\n</tool_call>', "\n"),
    "gemma": ('<|tool_call>call:NAME{city:<|"|>CITY<|"|>,days:2}<tool_call|>', ""),
    "qwen-xml": (
        "<tool_call>\n<function=NAME>\n<parameter=city>\nCITY\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        "\n",
    ),
    "glm": (
        "<tool_call>NAME\n<arg_key>city</arg_key>\n<arg_value>CITY</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
        "\n",
    ),
    "deepseek-r1": (
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜>",
        "\n",
        *DEEPSEEK,
    ),
    "deepseek-v3": (
        f"<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>",
        "",
        *DEEPSEEK,
    ),
    "mistral": (f"[TOOL_CALLS]NAME[ARGS]{ARGUMENTS}", ""),
    "mistral-small": (f"[TOOL_CALLS]NAME[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}", ""),
    "mistral-nemo": (
        f'{{"name": "NAME", "arguments": {ARGUMENTS}, "id": "a1b2c3d4e"}}',
        ", ",
        "[TOOL_CALLS][",
        "]",
    ),
    "llama3": (f'{{"name": "NAME", "parameters": {ARGUMENTS}}}', "; "),
}
# Harmony has no meaning without its tokens.
VOCABULARIES = [(f, s) for f in CALL_FORMATS for s in (False, True) if (f, s) != ("harmony", True)]
TOOLS = [tool("go", TRIP, strict=True), tool("go_on", TRIP)]


def written(family, *calls):
    if family not in WRITTEN:
        return declared(family, calls)
    call, between, before, after = (*WRITTEN[family], "", "")[:4]
    texts = [call.replace("NAME", name).replace("CITY", city) for name, city in calls]
    return before + between.join(texts) + after


def declared(family, calls):
    """The calls by the family's declaration, which the parsers' conformance table checks."""
    syntax = CALL_FORMATS[family].syntax
    texts = [write_call(family, name, {"city": city, "days": 2}) for name, city in calls]
    if syntax.separator is None:
        return "".join(texts)
    before, after = (fill(parts, {}) for parts in around(syntax.section, Slot.CALLS))
    texts = [text.removeprefix(before).removesuffix(after) for text in texts]
    return before + fill(syntax.separator, {}).join(texts) + after


def model_of(family, spelled=False):
    return fake_model("harmony" if family == "harmony" else None, family, spelled=spelled)


def cities(answer):
    assert (answer.content, answer.seen["finish"]) == ("", "tool_calls"), answer.said
    return [(call["name"], call["arguments"]["city"]) for call in answer.seen["tool_calls"]]


@pytest.mark.parametrize("family", CALL_FORMATS)
def test_random_forced_calls_validate(family):
    finished = 0
    names = (
        list(OBJECTS) if family in NOT_JSON else list(OBJECTS)[:: 6 if family in WRITTEN else 24]
    )
    for seed, name in enumerate(names):
        forced = {"tool_choice": pb.TOOL_CHOICE_REQUIRED, "tool_name": "f", "max_tokens": 600}
        answer = play(model_of(family), "", tools=[tool("f", OBJECTS[name])], seed=seed, **forced)
        if answer.seen["finish"] != "length":
            assert len(answer.seen["tool_calls"]) == 1, answer.said
            jsonschema.validate(answer.seen["tool_calls"][0]["arguments"], OBJECTS[name])
            finished += 1
    assert finished >= 0.75 * len(names)


@pytest.mark.parametrize(("family", "spelled"), VOCABULARIES)
class TestCalls:
    def test_a_call_that_fits_is_left_as_written(self, family, spelled):
        text = written(family, ("go", "Oslo"))
        for choice in (pb.TOOL_CHOICE_AUTO, pb.TOOL_CHOICE_REQUIRED):
            answer = play(model_of(family, spelled), text, tools=TOOLS, tool_choice=choice)
            assert cities(answer) == [("go", "Oslo")]
            assert answer.said.removesuffix("<|stop|>") == text

    def test_a_strict_tool_is_constrained_as_it_is_written(self, family, spelled):
        text = written(family, ("go", "Rome"))  # Functionary's prompt holds its first opener
        answer = play(
            model_of(family, spelled),
            text,
            tools=TOOLS,
            single_call=family not in WRITTEN,
            prompt=">>>",
        )
        assert cities(answer)[0] == ("go", "Oslo")
        assert "Rome" not in answer.said

    def test_another_tool_is_not(self, family, spelled):
        answer = play(model_of(family, spelled), written(family, ("go_on", "Rome")), tools=TOOLS)
        assert cities(answer) == [("go_on", "Rome")]

    def test_calls_may_be_parallel_unless_the_request_says_not(self, family, spelled):
        calls = [("go_on", "Rome"), ("go", "Oslo")]
        for single in (False, True):
            text = written(family, *calls)
            answer = play(model_of(family, spelled), text, tools=TOOLS, single_call=single)
            one = single or family in ("llama3", "gigachat-3", "gigachat-3.1")
            assert cities(answer) == (calls[:1] if one else calls)

    def test_a_named_function_is_the_only_one(self, family, spelled):
        named = {"tool_choice": pb.TOOL_CHOICE_REQUIRED, "tool_name": "go_on"}
        text = written(family, ("go", "Rome"), ("go", "Rome"))
        assert cities(play(model_of(family, spelled), text, tools=TOOLS, **named)) == [
            ("go_on", "Oslo")
        ]

    def test_none_gives_no_call(self, family, spelled):
        text = written(family, ("go", "Oslo"))
        answer = play(model_of(family, spelled), text, tools=TOOLS, tool_choice=pb.TOOL_CHOICE_NONE)
        assert (list(answer.calls), answer.seen["finish"]) == ([], "stop")


def test_a_new_family_needs_only_its_declaration(monkeypatch):
    syntax = CallSyntax(("<|use|>", Slot.NAME, " ", Slot.BODY, "<|used|>"))
    monkeypatch.setitem(CALL_FORMATS, "acme", CallFormat(signs=("use",), syntax=syntax))
    answer = play(model_of("acme"), "", tools=TOOLS[:1], tool_choice=pb.TOOL_CHOICE_REQUIRED)
    assert cities(answer) == [("go", "Oslo")]


def test_a_family_with_its_own_reader_is_served_but_cannot_be_forced(monkeypatch):
    def read(block, opener):
        block.deliver(Call("go_on", ARGUMENTS.replace("CITY", (yield))))
        return ""

    format = CallFormat(signs=("go",), opens=("<go>",), markers=("<go>",), read=read)
    monkeypatch.setitem(CALL_FORMATS, "by-hand", format)
    assert cities(play(model_of("by-hand"), "<go>A", tools=TOOLS)) == [("go_on", "A")]
    with pytest.raises(InvalidRequest, match="declares no syntax"):
        play(model_of("by-hand"), "", tools=TOOLS, tool_choice=pb.TOOL_CHOICE_REQUIRED)


ANSWER = '{"city": "Oslo", "days": 2}'
# A family's reasoning, and what its models write before an answer and before a call.
TURNS = {
    "kimi-k3": (k3("(think;a)think;"), k3("(response;"), k3("(response;)response;")),
    "cohere": ("<|START_THINKING|>a<|END_THINKING|>", "<|START_RESPONSE|>", ""),
    "solar": ("<|think|>a<|end|><|begin|>assistant", "<|content|>", ""),
    "inkling": ("<|content_thinking|>a<|end_message|><|message_model|>", "<|content_text|>", "go"),
    "muse": (f" to=self<|message|>a{MUSE} to=", "user<|message|>", "go<|message|>"),
    "apriel": ("Here are my reasoning steps:\na\n[BEGIN FINAL RESPONSE]\n", "", ""),
    "minimax-m3": ("<mm:think>a</mm:think>", "", ""),
    "k2-horizon": ("<ifm|think_fast>a</ifm|think_fast>", "", ""),
    "granite": ("<think>a</think>", "<response>", ""),
}


@pytest.mark.parametrize("family", TURNS)
def test_a_constrained_turn_may_be_framed_as_the_family_does(family):
    model = fake_model("think" if family == "granite" else family, family)
    thought, before_answer, before_call = TURNS[family]

    answer = play(model, text := thought + before_answer + ANSWER, schema=TRIP)
    assert (answer.said, answer.seen["reasoning"], answer.content) == (text, "a", ANSWER)

    text = thought + before_call + written(family, ("go", "Oslo"))
    answer = play(model, text, tools=TOOLS, tool_choice=pb.TOOL_CHOICE_REQUIRED)
    assert (answer.said.removesuffix("<|stop|>"), cities(answer)) == (text, [("go", "Oslo")])

    for seed in range(3):
        answer = play(model, thought, schema=TRIP, budget=0, seed=seed)
        assert json.loads(answer.content) == json.loads(ANSWER)
