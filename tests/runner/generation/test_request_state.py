"""One reply's rules, on a fake model."""

import pytest

from runner.engines.interface import ANYTHING
from runner.engines.tokenizer import Span
from runner.errors import InvalidRequest
from tests.support.generation import Answer, closed, fake_model, play, start, tool
from tutti_proto import generation_pb2 as pb

MOOD = closed(mood={"enum": ["calm"]})
TRIP = closed(city={"type": "string"}, days={"type": "integer"})
SHORT_LOOPS = pb.LoopGuard(min_tokens=40)
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def think():
    return fake_model("think", "hermes")


def harmony():
    return fake_model("harmony", "harmony")


def test_text_that_shares_a_token_with_a_spelled_closer_does_not_escape_the_schema():
    model = fake_model("think")
    tokens = model.tokenizer.encode([Span("<think>Hm."), Span("</think", literal=True)])
    answer = play(model, [*tokens, model.tokenizer.pieces.index(b'>"')], schema=MOOD)
    assert (answer.reasoning, answer.seen["content_json"]) == ("Hm.", {"mood": "calm"})


@pytest.mark.parametrize("text", ['{"city":"Oslo","days":2}', '{"city": "Oslo", "days": 2}'])
def test_json_may_be_compact_or_spaced(text):
    assert play(think(), text, schema=TRIP).content == text


def test_any_object_may_be_laid_out_freely_within_bounds():
    text = '{\n  "caf\\u00e9": [1,2, 3]\n}'
    assert play(think(), text, schema={"type": "object"}).content == text
    assert " " * 33 not in play(think(), "{" + " " * 99, schema={"type": "object"}).content


def test_forced_tokens_are_not_sampled():
    state = start(fake_model(), schema=closed(a_long_and_certain_key={"type": "boolean"}))
    assert fake_model().decode(state.next.forced).startswith(b'{"a_long_and_certain')
    assert state.tokens[state.prompt_length :] == list(state.next.forced)


def test_reasoning_has_no_mask():
    state = start(think(), schema=MOOD)
    assert state.next.mask is not None
    assert state.accept(think().tokenizer.markers["<think>"]) == ANYTHING


def test_white_space_cannot_run_on():
    answer = play(think(), "<think>Hm.</think>" + "\n" * 500, schema=MOOD)
    assert answer.seen["content_json"] == {"mood": "calm"}
    assert answer.said.count("\n") <= 4


def test_a_marker_cannot_be_written_inside_a_string():
    answer = play(think(), '{"city":"<tool_call>', schema=TRIP, tools=[tool("f")])
    assert think().tokenizer.markers["<tool_call>"] not in answer.tokens


def test_json_that_ends_at_the_limit_is_a_stop_and_json_cut_by_it_is_not():
    length = len(play(think(), '{"mood":"calm"}', schema=MOOD).tokens)
    for limit, finish in ((length, "stop"), (length - 1, "length")):
        answer = play(think(), '{"mood":"calm"}', schema=MOOD, max_tokens=limit)
        assert (len(answer.tokens), answer.seen["finish"]) == (limit, finish)


@pytest.mark.parametrize("header", ["", "assistant\n"])
def test_a_begun_answer_is_continued_under_the_schema(header):
    prompt = header + '{"city": "Os'
    answer = play(think(), 'lo", "days": 2}', schema=TRIP, opening="within-content", prompt=prompt)
    assert answer.content == 'lo", "days": 2}'


def test_a_begun_answer_that_breaks_the_schema_is_refused():
    with pytest.raises(InvalidRequest, match="cannot be continued"):
        play(think(), "", schema=TRIP, opening="within-content", prompt="Sure! ")


@pytest.mark.parametrize("family", [("harmony",) * 2, (None, "llama3"), ("think", None), ()])
@pytest.mark.parametrize("opening", ["turn", "within-content"])
def test_a_call_can_be_forced_from_any_model(family, opening):
    forced = {"tool_choice": pb.TOOL_CHOICE_REQUIRED, "tool_name": "f"}
    answer = play(fake_model(*family), "No.", opening=opening, tools=[tool("f")], **forced)
    assert answer.seen["tool_calls"] == [{"name": "f", "arguments": {}}]


def test_the_native_python_tool_takes_bare_code():
    text = "<|channel|>analysis to=python code<|message|>print(1)<|call|>"
    answer = play(harmony(), text, tools=[tool("python")], tool_choice=pb.TOOL_CHOICE_REQUIRED)
    assert answer.seen["tool_calls"] == [{"name": "python", "arguments": "print(1)"}]


def test_a_strict_call_with_a_broken_header_is_written_again():
    text = '<|channel|>commentary to=functions.f {"mood":1}<|call|>'
    answer = play(harmony(), text, tools=[tool("f", MOOD, strict=True)])
    assert answer.seen["tool_calls"] == [{"name": "f", "arguments": {"mood": "calm"}}]


def test_a_json_answer_is_not_taken_for_a_bare_call():
    text = '{"name": "Bob", "age": 3}'
    answer = play(fake_model(None, "llama3"), text, tools=[tool("f", MOOD, strict=True)])
    assert (answer.content, list(answer.calls)) == (text, [])


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_the_budget_is_exact(budget):
    answer = play(think(), "<think>" + "q w " * 20, budget=budget)
    assert answer.finish.reasoning_tokens == budget
    assert answer.said.endswith("\n</think><|stop|>")


def test_reasoning_that_opens_again_after_the_budget_is_closed_again():
    closed_once = "<|channel|>analysis<|message|>q<|end|><|start|>assistant<|channel|>final"
    again = "<|message|>A<|end|><|start|>assistant<|channel|>analysis<|message|>more"
    answer = play(harmony(), closed_once + again, budget=1)
    assert (answer.reasoning, answer.content) == ("q", "A")


def test_a_loop_of_whole_reasoning_messages_is_closed():
    answer = play(harmony(), THOUGHT * 50, loop_guard=SHORT_LOOPS)
    assert "<|channel|>final<|message|>" in answer.said
    assert (answer.seen["finish"], answer.finish.loops) == ("stop", 1)


def test_a_loop_in_a_call_drops_the_call():
    text = '<tool_call>{"name": "f", "arguments": {"a": "' + "la" * 200
    answer = play(think(), text, tools=[tool("f")], loop_guard=SHORT_LOOPS)
    assert (answer.seen["stop_reason"], list(answer.calls)) == ("repetition", [])


def test_a_stop_string_is_named_and_a_false_start_is_sent():
    answer = play(think(), "<think>END</think>one EN two END", stop=["END"])
    assert (answer.content, answer.finish.stop_string) == ("one EN two ", "END")
    assert play(think(), "one EN", stop=["END"]).content == "one EN"


def test_a_raw_prompt_is_unparsed_and_may_stop_at_a_marker():
    answer = play(harmony(), "final<|message|>a<|end|>b", opening="", stop=["<|end|>"])
    assert (answer.content, answer.seen["finish"]) == ("finala", "stop")


@pytest.mark.parametrize("offered", [[], [tool("f")]])
@pytest.mark.parametrize(
    "call",
    [
        "<|channel|>analysis to=python code<|message|>print(1)<|call|>",
        ' to=browser.search<|channel|>analysis json<|message|>{"query":"x"}<|call|>',
        "<|channel|>commentary to=container.exec {}<|call|>",
    ],
)
def test_a_built_in_tool_that_was_not_offered_is_never_called(call, offered):
    assert not start(harmony(), tools=offered).guided
    answer = play(harmony(), THOUGHT + call, tools=offered, call_pieces=True)
    assert answer.reasoning == "Hm."
    assert {call.name for call in answer.calls} <= {each.name for each in offered}
    assert offered or answer.said.endswith("<|start|>assistant<|channel|>final<|message|><|stop|>")


def test_an_unlisted_tool_may_be_called_only_where_the_listed_ones_may():
    text = ' to=browser.search<|channel|>analysis json<|message|>{"query":"x"}<|call|>'
    fields = {"tools": [tool("f")], "unlisted_tools": ["browser.search"]}
    assert [call.name for call in play(harmony(), text, **fields).calls] == ["browser.search"]
    assert not play(harmony(), text, tool_choice=pb.TOOL_CHOICE_NONE, **fields).calls


def test_a_wrong_function_name_reaches_only_a_client_that_offered_tools():
    text = "<|channel|>commentary to=functions.g<|message|>{}<|call|>"
    assert [call.name for call in play(harmony(), text, tools=[tool("f")]).calls] == ["g"]
    assert not play(harmony(), text).calls


def test_repairs_are_counted():
    text = '<|tool_call>call:f{city:<|"|>Oslo<|"|>days:2}<tool_call|>'
    answer = play(fake_model(None, "gemma"), text, tools=[tool("f", TRIP)])
    assert answer.seen["tool_calls"] == [{"name": "f", "arguments": {"city": "Oslo", "days": 2}}]
    assert answer.finish.call_repairs == 1


def test_a_long_forced_run_is_spread_over_steps():
    text = " ".join(map(str, range(500)))
    assert len(start(fake_model(), schema={"const": text}).next.forced) == 512
    assert play(fake_model(), "", schema={"const": text}).seen["content_json"] == text


def test_nothing_is_compiled_once_a_request_has_started(monkeypatch):
    state = start(think(), tools=[tool("f", MOOD, strict=True)])
    monkeypatch.setattr(think().compiler, "compile", None)
    call = '<think>A.<tool_call>{"name": "f", "arguments": {"mood": "calm"}}</tool_call><|stop|>'
    for token in think().tokenizer.encode([Span(call)]):
        state.accept(token)
    assert Answer().fold(state.take_updates()).seen["finish"] == "tool_calls"


@pytest.mark.parametrize("family", [None, "hermes", "gemma"])
@pytest.mark.parametrize("text", ['{"name": "f", "arguments": {"mood": "X"}}', 'f(mood="X")'])
def test_a_strict_call_without_tags_is_checked_and_written_again(family, text):
    for mood in ("calm", "wild"):
        answer = play(
            fake_model(None, family), text.replace("X", mood), tools=[tool("f", MOOD, True)]
        )
        assert answer.seen["tool_calls"][0] == {"name": "f", "arguments": {"mood": "calm"}}
        assert (answer.content, "tool_call" in answer.said) == ("", mood == "wild")


def test_the_finish_has_the_schedulers_draft_counts():
    state = start(fake_model(), max_tokens=1)
    state.draft_tokens, state.accepted_draft_tokens = 5, 3
    state.accept(70)
    finish = state.take_updates()[-1].finish
    assert (finish.draft_tokens, finish.accepted_draft_tokens) == (5, 3)
