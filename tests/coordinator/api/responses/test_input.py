"""What a body becomes on its way to the worker, and what is refused."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.clients import PATH, function, user
from tests.support.fake_worker import ACCEPT, fail, finish, say


def part(kind, text):
    return {"type": kind, "text": text}


def past_call(call_id, name="f", arguments="{}"):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}


def result(call_id, output):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def test_every_spelling_of_a_message(api):
    refusal = {"type": "refusal", "refusal": "No."}
    items = [
        {"type": "message", "role": "developer", "content": [part("input_text", "Rules.")]},
        {"role": "user", "content": [part("input_text", "One"), part("text", "two")]},
        {"id": "msg_1", "role": "assistant", "content": [part("output_text", "Hm."), refusal]},
        {"role": "system", "content": "Late."},
        user("Go on."),
    ]
    api.create(items, instructions="First.")
    assert api.messages() == [
        ("system", "First.\n\nRules."),
        ("user", "One\ntwo"),
        ("assistant", "Hm.\nNo."),
        ("system", "Late."),
        ("user", "Go on."),
    ]


def test_one_replys_items_are_one_message_and_results_follow_their_calls(api):
    items = [
        user("Go."),
        {
            "type": "reasoning",
            "summary": [],
            "content": [part("reasoning_text", "Plan.")],
        },
        {"role": "assistant", "content": "Looking."},
        past_call("a", "f", "{not json"),
        {"type": "reasoning", "summary": [part("summary_text", "More.")]},
        past_call("b", "g", {"n": 1}),
        result("b", [part("input_text", "B")]),
        result("a", ""),
    ]
    api.create(items)
    assert api.messages()[1:] == [
        ("assistant", "Plan.\n\nMore.", "Looking.", "f({not json)", 'g({"n":1})'),
        ("tool", "f"),
        ("tool", "g", "B"),
    ]


def test_reasoning_that_only_openai_can_read_adds_no_turn(api):
    sealed = {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA"}
    api.create([user("One"), sealed, user("Two")])
    assert api.messages() == [("user", "One"), ("user", "Two")]


def test_options_reach_the_worker_and_are_repeated(api, stream):
    schema = {"type": "object", "properties": {"b": {}, "a": {}}}
    body = {
        "temperature": 0.5,
        "max_output_tokens": 77,
        "reasoning": {"effort": "high"},
        "text": {"format": {"type": "json_schema", "name": "pair", "schema": schema}},
        "tools": [function("f", strict=True)],
        "parallel_tool_calls": False,
        "metadata": {"run": "7"},
    }
    response = api.create(stream=stream, **body)
    # With the fields that the Open Responses schema requires.
    body["tools"][0] |= {"description": None, "parameters": None}
    body["text"]["format"] = {"description": None, "strict": False} | body["text"]["format"]
    body["reasoning"]["summary"] = None
    assert {key: response[key] for key in body} == body
    request = api.request
    assert (request.sampling.temperature, request.max_tokens) == (0.5, 77)
    assert (request.chat.effort, request.single_call) == ("high", True)
    assert request.response_schema == json.dumps(schema, separators=(",", ":"))
    assert request.tools[0].strict


def test_json_object(api):
    api.create(text={"format": {"type": "json_object"}})
    assert json.loads(api.request.response_schema) == {"type": "object"}


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
FILE = {"type": "input_file", "file_id": "file-1"}
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": None}, "input: this field is required"),
        ({"input": []}, "input: expected 1 to"),
        ({"input": [user([IMAGE])]}, "Could not process image in input: "),
        ({"input": [user([FILE])]}, "Tutti stores no files. Send the file itself"),
        ({"input": [user([AUDIO])]}, "'input_audio' content is not supported"),
        ({"input": [past_call("a"), result("a", [AUDIO])]}, "input[1].output[0]: 'input_audio'"),
        ({"input": [{"role": "user"}]}, "input[0].content: this field is required"),
        ({"input": [{"role": "tool", "content": "1"}]}, "function_call_output items"),
        ({"input": [{"role": "assistant", "tool_calls": [{}]}]}, "a Chat Completions message"),
        ({"input": [{"type": "mcp_call"}]}, "input[0].type: an item of the type 'mcp_call'"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id: this field"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id: no item 'msg_1'"),
        ({"previous_response_id": "resp_1"}, "previous_response_id: No response 'resp_1'"),
        ({"background": True, "store": False}, "store: a background response must be stored"),
        ({"conversation": "conv_1"}, "conversation: this option is not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt: this option is not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format: this option"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema: this field"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort: 'huge' is not one of "),
        ({"max_output_tokens": 0}, "max_output_tokens: expected integer >= 1"),
        ({"metadata": {"a": 1}}, "metadata: expected string"),
    ],
)
def test_refusals(refusal, body, words):
    assert words in refusal(PATH, **{"input": "Hello"} | body)


def test_a_workers_refusal_names_our_field(api):
    api.worker.script = [fail("INVALID", "response_format has a broken $ref", "response_format")]
    error = api.post().json()["error"]
    assert (error["param"], error["message"]) == ("text.format", "text.format has a broken $ref")


TOO_LONG = fail("TOO_LONG", "prompt is too long: 5000 tokens > 4096 maximum", "messages")
TURNS = [user("1"), past_call("a"), result("a", "A"), {"role": "system", "content": "Late."}]
TURNS += [user("2"), user("3"), user("4")]


class FitsIn:
    """A script that refuses a conversation of more than `most` messages."""

    def __init__(self, worker, most):
        self.worker, self.most = worker, most

    def __iter__(self):
        fits = len(self.worker.requests[-1].chat.messages) <= self.most
        return iter([ACCEPT, say(content="Hi."), finish()] if fits else [TOO_LONG])


def test_truncation_drops_whole_turns_and_says_so(api, stream):
    api.worker.script = FitsIn(api.worker, 3)
    response = api.create(TURNS, stream, instructions="Rules.", truncation="auto")
    assert api.messages() == [("system", "Rules.\n\nLate."), ("user", "3"), ("user", "4")]
    assert [warning.split(":")[0] for warning in response["warnings"]] == ["truncation"]
    assert len(api.responses.input_items.list(response["id"]).data) == len(TURNS)


@pytest.mark.parametrize(("truncation", "most"), [("disabled", 3), ("auto", 0)])
def test_an_overflow_that_truncation_does_not_cure(api, truncation, most):
    api.worker.script = FitsIn(api.worker, most)
    response = api.post(TURNS, truncation=truncation)
    assert response.status_code == 400
    assert response.json()["error"]["code"] == "context_length_exceeded"


WORD = st.sampled_from(["a", "b", "", "é\n"])
TEXT = WORD | st.lists(st.builds(part, st.just("input_text"), WORD), max_size=2)
TOOLS = st.lists(st.builds(function, st.sampled_from("fg")), max_size=2)
ITEM = st.fixed_dictionaries(
    {
        "type": st.sampled_from(
            [
                *("message", "reasoning", "web_search_call", "additional_tools"),
                *("function_call", "function_call_output", "custom_tool_call"),
                *("custom_tool_call_output", "tool_search_call", "tool_search_output"),
            ]
        ),
        "role": st.sampled_from(["user", "assistant", "developer"]),
        "call_id": WORD,
        "name": st.sampled_from("fg"),
        "content": TEXT,
        "output": TEXT,
    },
    optional={"id": WORD, "namespace": WORD, "arguments": WORD | st.just([1]), "tools": TOOLS},
)


def test_whatever_is_accepted_is_stored_as_the_model_read_it(api):
    @settings(max_examples=30)
    @given(st.lists(ITEM, min_size=1, max_size=5))
    def check(items):
        response = api.post([*items, user("Go.")])
        assert response.status_code in (200, 400), response.text
        if response.is_success:
            first = api.request
            listed = api.responses.input_items.list(response.json()["id"], order="asc")
            api.create([item.to_dict() for item in listed])
            assert (api.request.chat, api.request.tools) == (first.chat, first.tools)

    check()
