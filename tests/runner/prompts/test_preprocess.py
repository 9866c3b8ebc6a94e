import pytest

from coordinator.api.conversation import normalise
from runner.errors import InvalidRequest
from runner.models.profile import Profile
from runner.prompts.conversation import Effort
from runner.prompts.images import ImagePlaceholders
from runner.prompts.preprocess import preprocess
from tests.support.prompts import assistant, call, chat, result, tool, user, wide_limits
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
    return preprocess(chat(*messages, **fields), profile, wide_limits(), ImagePlaceholders()).turns


def results(*messages):
    return [made.result for turn in turns(*normalise(messages).messages) for made in turn.calls]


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
def test_inline_reasoning_is_split_off(format_name, text, split):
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
    made, orphan = turns(assistant("", call()), result("4 C", "other"))
    assert made.calls[0].result is None and (orphan.role, orphan.content) == ("tool", "4 C")


def test_tools_are_left_out_when_none_may_be_called():
    request = chat(user("Hi"), tools=[tool()], tool_choice=pb.TOOL_CHOICE_NONE)
    assert preprocess(request, THINKS, wide_limits(), ImagePlaceholders()).tools == ()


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
        preprocess(request_, THINKS, wide_limits(), ImagePlaceholders())
    assert refusal.value.field == field


LEVELS = Profile(
    reasoning_format="harmony", efforts=("low", "medium", "high"), default_effort="medium"
)
SWITCH = Profile(reasoning_format="think", toggleable=True, default_effort="medium")
OFF = Profile(reasoning_format="gemma", toggleable=True, default_effort="none")
GAPPED = Profile(reasoning_format="think", efforts=("low", "high"), default_effort="high")


@pytest.mark.parametrize(
    ("profile", "asked", "effort"),
    [
        (LEVELS, {}, Effort(True, "medium")),
        (LEVELS, {"effort": "none"}, Effort(True, "low")),
        (LEVELS, {"effort": "minimal"}, Effort(True, "low")),
        (LEVELS, {"effort": "max"}, Effort(True, "high")),
        (LEVELS, {"thinking": False}, Effort(True, "low")),
        (LEVELS, {"effort": "xhigh"}, Effort(True, "high")),
        (GAPPED, {"effort": "medium"}, Effort(True, "high")),
        (SWITCH, {}, Effort(True)),
        (SWITCH, {"effort": "none"}, Effort(False)),
        (SWITCH, {"effort": "minimal"}, Effort(True)),
        (SWITCH, {"effort": "high", "thinking": False}, Effort(True)),
        (SWITCH, {"thinking": False}, Effort(False)),
        (OFF, {}, Effort(False)),
        (OFF, {"thinking": True}, Effort(True)),
        (OFF, {"effort": "low"}, Effort(True)),
        (Profile(), {}, Effort(None)),
        (Profile(), {"thinking": False}, Effort(False)),
        (Profile(), {"effort": "max"}, Effort(True, "high")),
    ],
)
def test_a_request_gets_the_nearest_level(profile, asked, effort):
    assert (
        preprocess(chat(user("Hi"), **asked), profile, wide_limits(), ImagePlaceholders()).effort
        == effort
    )
