import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.api.conversation import ROLES, arguments_object, normalise, past_call
from tutti_proto.generation_pb2 import Message, ToolCall


def message(role, content="", **fields):
    return Message(role=ROLES[role], content=content, **fields)


def calling(*calls):
    return message("assistant", calls=[ToolCall(id=id, name=name) for id, name in calls])


def results(*messages):
    found = normalise(messages).messages
    return [(m.call_id, m.name, m.content) for m in found if m.role == ROLES["tool"]]


def test_opening_system_messages_merge_and_a_late_one_stays():
    roles = ["system", "developer", "user", "system"]
    chat = normalise(message(role, text) for role, text in zip(roles, "abcd", strict=True))
    assert list(chat.messages) == [
        message("system", "a\n\nb"),
        message("user", "c"),
        message("system", "d"),
    ]


def test_merged_system_messages_keep_their_names():
    chat = normalise([message("system", "a", name="Rules"), message("system", "b")])
    assert list(chat.messages) == [message("system", "Rules: a\n\nb")]


@given(st.permutations(range(5)))
def test_results_get_their_calls_names_and_order(order):
    turn = calling(*[(f"id{n}", f"f{n}") for n in range(5)])
    answers = [message("tool", str(n), call_id=f"id{n}") for n in order]
    assert results(turn, *answers) == [(f"id{n}", f"f{n}", str(n)) for n in range(5)]


def test_results_without_ids_match_by_name_then_by_place():
    turn = calling(("", "a"), ("", "b"), ("", "a"))
    answers = [message("tool", "1", name="b"), message("tool", "2", name="a"), message("tool", "3")]
    assert results(turn, *answers) == [
        ("call00000", "a", "2"),
        ("call00001", "b", "1"),
        ("call00002", "a", "3"),
    ]


def test_an_id_used_in_every_turn_means_the_latest_call():
    first = [calling(("0", "a")), message("tool", "1", call_id="0")]
    second = [calling(("0", "b"), ("0", "c")), *[message("tool", n, call_id="0") for n in "23"]]
    assert results(*first, *second) == [("0", "a", "1"), ("0", "b", "2"), ("0", "c", "3")]


def test_a_result_whose_call_was_compacted_away_stays_after_the_others():
    assert results(message("tool", "1", call_id="x", name="a")) == [("x", "a", "1")]
    answers = [message("tool", "1", call_id="x"), message("tool", "2", call_id="y")]
    assert results(calling(("y", "a")), *answers) == [("y", "a", "2"), ("x", "", "1")]


@pytest.mark.parametrize(
    "text", ['{"a":1}', '{"a": "Os', "[1]", "7", '{"a":' * 200 + "1" + "}" * 200]
)
def test_arguments_survive_an_api_that_needs_an_object(text):
    assert past_call("id", "f", arguments_object(ToolCall(arguments=text))).arguments == text


@pytest.mark.parametrize("empty", [None, "", " ", {}])
def test_empty_arguments_are_an_empty_object(empty):
    assert past_call("id", "f", empty).arguments == "{}"
