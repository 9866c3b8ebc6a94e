"""What the Open Responses specification asks beyond OpenAI's types."""

import pytest

from tests.support.clients import PATH, events_in, function, user
from tests.support.fake_worker import fail, say
from tutti_proto.generation_pb2 import TokenLogprob

NUMBERS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "top_logprobs")
REQUIRED = {
    *("id", "object", "created_at", "completed_at", "status", "incomplete_details", "error"),
    *("model", "instructions", "previous_response_id", "output", "usage", "metadata"),
    *("tools", "tool_choice", "parallel_tool_calls", "max_tool_calls", "max_output_tokens"),
    *("text", "reasoning", "truncation", "store", "background", "service_tier", *NUMBERS),
    *("safety_identifier", "prompt_cache_key"),
}


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("steps", [[say(content="Hi.")], [say(content="H"), fail("INTERNAL", "x")]])
def test_every_response_has_the_required_fields(api, steps, background):
    api.will(steps)
    text = {"format": {"schema": {"type": "object"}}}
    events = events_in(
        api.post(stream=True, background=background, tools=[function("f")], text=text)
    )
    first, *_, last = responses = [event["response"] for event in events if "response" in event]
    assert (first["id"], first["output"]) == (last["id"], [])
    for response in responses:
        assert response.keys() >= REQUIRED
        assert [response[name] for name in NUMBERS] == [1, 1, 0, 0, 0]
        assert response["reasoning"] == {"effort": None, "summary": None}
        assert response["tools"] == [function("f", description=None, parameters=None, strict=None)]
        assert response["text"]["format"] == text["format"] | {
            "type": "json_schema",
            "name": "response",
            "description": None,
            "strict": False,
        }


def test_its_request_fields_are_accepted(api):
    repeated = {
        "temperature": 0,
        "presence_penalty": 0.5,
        "frequency_penalty": -0.5,
        "safety_identifier": "someone",
        "prompt_cache_key": "a-thread",
        "background": False,
        "tool_choice": {"type": "allowed_tools", "mode": "none", "tools": [function("f")]},
    }
    ignored = {"service_tier": "flex", "stream_options": {"include_obfuscation": False}}
    response = api.post(tools=[function("f")], **repeated, **ignored).json()
    assert {key: response[key] for key in repeated} == repeated
    assert response["service_tier"] == "default"


def test_a_messages_phase_is_kept(api):
    phases = ["commentary", "final_answer"]
    given = [{"role": "assistant", "phase": phase, "content": "Four."} for phase in phases]
    response = api.create([*given, user("Again.")])
    listed = api.responses.input_items.list(response["id"], order="asc")
    assert [item.to_dict().get("phase") for item in listed] == [*phases, None]


def test_logprobs_have_their_required_fields(api, stream):
    token = TokenLogprob(piece=b"Hi", logprob=-0.5, top=[TokenLogprob(piece=b"Ho", logprob=-1)])
    api.will([say(content="Hi", logprobs=[token])])
    [message] = api.create(stream=stream, top_logprobs=1)["output"]
    other = {"token": "Ho", "logprob": -1, "bytes": [72, 111]}
    assert message["content"][0]["logprobs"] == [
        {"token": "Hi", "logprob": -0.5, "bytes": [72, 105], "top_logprobs": [other]}
    ]


def test_an_unset_option_reads_as_the_models_default(agent_runner):
    body = {"model": "think", "input": "Hello", "max_output_tokens": 1}
    response = agent_runner.http.post(PATH, json=body).json()
    props = agent_runner.http.get("/props?model=think").json()
    defaults = props["default_generation_settings"]["params"]
    for name in ("temperature", "top_p"):
        assert response[name] == pytest.approx(defaults[name])
