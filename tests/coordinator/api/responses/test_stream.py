import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.clients import ResponsesClient, events_in, function, kinds
from tests.support.fake_worker import ScriptedWorker, call, fail, finish, say

TEXT = st.text(min_size=1, max_size=5)
STEP = st.one_of(
    TEXT.map(lambda text: say(reasoning=text)),
    TEXT.map(lambda text: say(content=text)),
    st.builds(call, st.sampled_from(["f", "note"]), TEXT),
)


def without_ids(response):
    return [{k: v for k, v in item.items() if not k.endswith("id")} for item in response["output"]]


def test_streamed_whole_and_stored_are_the_same(coordinator):
    tools = [function("f"), {"type": "custom", "name": "note"}]
    with ScriptedWorker(coordinator) as worker:
        api = ResponsesClient(coordinator, worker)

        @settings(max_examples=20)
        @given(st.lists(STEP, max_size=6), st.sampled_from(["STOP", "LENGTH"]))
        def check(steps, reason):
            api.will([*steps, finish(reason)])
            whole, streamed = (api.create(stream=stream, tools=tools) for stream in (False, True))
            assert without_ids(whole) == without_ids(streamed)
            assert api.responses.retrieve(streamed["id"]).to_dict() == streamed
            ids = [item["id"] for item in streamed["output"]]
            assert len(set(ids)) == len(ids)

        check()


def test_items_keep_the_models_order(api, stream):
    api.will([say(reasoning="A", content="B"), say(reasoning="C"), call("f", "{}"), call("g", "1")])
    response = api.create(stream=stream)
    assert kinds(response) == ["reasoning", "message", "reasoning", *["function_call"] * 2]
    assert response["usage"] == {
        "input_tokens": 10,
        "input_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 0},
        "output_tokens": 5,
        "output_tokens_details": {"reasoning_tokens": 2},
        "total_tokens": 15,
    }


@pytest.mark.parametrize("reason", ["LENGTH", "REPETITION"])
def test_a_reply_cut_short_is_incomplete_and_can_be_continued(api, stream, reason):
    api.will([say(reasoning="Hm.", content="Half"), finish(reason)])
    response = api.create(stream=stream)
    assert (response["status"], response["completed_at"]) == ("incomplete", None)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
    api.create(None, previous_response_id=response["id"])
    assert api.messages() == [("user", "Hello"), ("assistant", "Hm.", "Half")]


def test_a_long_text_comes_in_short_deltas(api):
    api.will([say(content="é" * 20_000)])
    deltas = [event["delta"] for event in events_in(api.post(stream=True)) if "delta" in event]
    assert [len(delta) for delta in deltas] == [8192, 8192, 3616]


@pytest.mark.parametrize(
    ("kind", "code"), [("INTERNAL", "server_error"), ("INVALID", "invalid_prompt")]
)
def test_a_failure_is_told_twice_and_not_stored(api, kind, code):
    api.will([say(content="Half"), fail(kind, "it broke")])
    *_, error, failed = events = events_in(api.post(stream=True))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    openai.types.responses.ResponseErrorEvent.model_validate(error)
    assert error["message"] == error["error"]["message"] == "it broke"
    response = openai.types.responses.ResponseFailedEvent.model_validate(failed).response
    assert (response.status, response.error.code) == ("failed", code)
    with pytest.raises(openai.NotFoundError):
        api.responses.retrieve(response.id)
