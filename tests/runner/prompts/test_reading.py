import pytest

from runner.errors import InvalidRequest
from runner.models.profile import Profile
from runner.prompts.reading import read_conversation
from tests.support.prompts import assistant, call, chat, result, tool, user
from tutti_proto import generation_pb2 as pb

THINKS = Profile(reasoning_format="think")
TWO_LOOPS = [
    user("Oslo?"),
    assistant("", call(), reasoning="first"),
    result("4 C"),
    assistant("Cold.", reasoning="second"),
    user("Rome?"),
    assistant("", call(), reasoning="third"),
    result("20 C"),
]


def turns(*messages, profile=THINKS, **fields):
    return read_conversation(chat(*messages, **fields), profile).turns


def results(*messages):
    return [made.result for turn in turns(*messages) for made in turn.calls]


def test_reasoning_is_kept_in_an_unfinished_loop_alone():
    assert [turn.reasoning for turn in turns(*TWO_LOOPS) if turn.reasoning] == ["third"]


def test_an_option_keeps_all_reasoning():
    kept = turns(*TWO_LOOPS, options={"preserve_thinking": True})
    assert [turn.reasoning for turn in kept if turn.reasoning] == ["first", "second", "third"]


@pytest.mark.parametrize(
    ("format_name", "text", "split"),
    [
        ("think", "\n<think>\nHm.\n</think>\n\nYes </think>", ("Hm.", "Yes </think>")),
        ("gemma", "<|channel>thought\nHm.<channel|>Yes", ("Hm.", "Yes")),
        ("harmony", "<think>Hm.</think>Yes", ("Hm.", "Yes")),
        ("think", "Write <think>a</think>", ("", "Write <think>a</think>")),
        (None, "<think>Hm.</think>Yes", ("", "<think>Hm.</think>Yes")),
    ],
)
def test_inline_reasoning_is_lifted(format_name, text, split):
    [turn] = turns(assistant(text, call()), profile=Profile(reasoning_format=format_name))
    assert (turn.reasoning, turn.content) == split


def test_results_find_their_calls_in_any_order():
    ids = [str(number) for number in range(3000)]
    made = assistant("", *map(call, ids))
    assert results(made, *(result(i, i) for i in reversed(ids))) == ids


def test_an_id_may_be_used_again():
    assert results(*TWO_LOOPS) == ["4 C", "20 C"]
    assert results(assistant("", call(), call()), result("a"), result("b")) == ["a", "b"]


def test_results_without_ids_go_by_name_and_then_by_order():
    made = assistant("", call(""), call("", "clock"), call(""))
    answers = result("noon", "", "clock"), result("a", ""), result("b", "", "")
    assert results(made, *answers) == ["a", "noon", "b"]


def test_a_result_without_its_call_stays_a_turn():
    made, stray = turns(assistant("", call()), result("4 C", "other"))
    assert made.calls[0].result is None and (stray.role, stray.content) == ("tool", "4 C")


def test_tools_are_left_out_when_none_may_be_called():
    request = chat(user("Hi"), tools=[tool()], tool_choice=pb.TOOL_CHOICE_NONE)
    assert read_conversation(request, THINKS).tools == ()


@pytest.mark.parametrize(
    ("request_", "field"),
    [
        (chat(), "messages"),
        (chat(assistant("")), "messages"),
        (chat(user("Hi"), tools=[pb.Tool(name="f", parameters="{")]), "tools"),
        (chat(user("Hi"), options=[1]), "chat_template_kwargs"),
    ],
)
def test_a_refusal_names_the_field(request_, field):
    with pytest.raises(InvalidRequest, match=field) as refusal:
        read_conversation(request_, THINKS)
    assert refusal.value.field == field
