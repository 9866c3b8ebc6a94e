import json
import re

import pytest

from tests.support.clients import openai_client
from tests.support.fake_worker import ACCEPT, ScriptedWorker, call, finish, say
from tests.support.models import ANSWER, chat_body
from tutti_proto import generation_pb2 as pb

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in "ab"]


def test_sampling_reaches_the_worker(sent):
    options = {"temperature": 0.5, "top_p": 0.25, "top_k": 7, "min_p": 0.125, "seed": 3}
    options |= {"presence_penalty": -1, "frequency_penalty": 1, "repetition_penalty": 1.5}
    request = sent(PATH, messages=HELLO, logit_bias={"12": -100}, stop="END", **options)
    assert request.sampling == pb.Sampling(logit_bias={12: -100}, **options)
    assert request.stop == ["END"]


def test_unset_options_are_left_to_the_model(sent):
    request = sent(PATH, messages=HELLO, seed=-1, stop=[""], temperature=None)
    assert (request.sampling, request.stop) == (pb.Sampling(), [])
    assert not request.HasField("max_tokens")


def test_whole_floats_and_huge_integers(sent):
    request = sent(PATH, messages=HELLO, max_tokens=256.0, top_k=10**30, seed=-(10**30))
    assert (request.max_tokens, request.sampling.top_k) == (256, 2**32 - 1)
    assert sent(PATH, messages=HELLO, max_completion_tokens=1e20).max_tokens == 2**32 - 1


def test_a_schema_keeps_its_order_and_its_integers(sent):
    schema = {"properties": {"z": {"maximum": 20}, "a": {"const": 1.0}}}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    request = sent(PATH, messages=HELLO, response_format=wanted)
    assert request.response_schema == json.dumps(schema, separators=(",", ":"))


@pytest.mark.parametrize(
    ("choice", "mode", "forced", "offered"),
    [
        ("none", "NONE", "", "ab"),
        ("required", "REQUIRED", "", "ab"),
        (TOOLS[1], "REQUIRED", "b", "ab"),
        ({"type": "allowed_tools", "allowed_tools": {"tools": TOOLS[1:]}}, "AUTO", "", "b"),
    ],
)
def test_tool_choice(sent, choice, mode, forced, offered):
    request = sent(PATH, messages=HELLO, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    assert pb.ToolChoice.Name(request.tool_choice) == f"TOOL_CHOICE_{mode}"
    assert (request.tool_name, request.single_call) == (forced, True)
    assert [tool.name for tool in request.tools] == list(offered)


def user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (user({"type": "image_url"}), "messages[0].content[0].image_url: this field is required"),
        (user("Hear", {"type": "input_audio"}), "messages[0].content[1]: 'input_audio' content"),
        (user({"type": "file"}), "messages[0].content[0].file: this field is required"),
        (user({"image_url": {"url": "x"}}), "messages[0].content[0].text: this field is required"),
        (user({"type": "thinking", "thinking": [{"type": "video"}]}), "'video' content"),
        ({"modalities": ["text", "audio"]}, "modalities: this option is not supported"),
        ({"web_search_options": {}}, "web_search_options: "),
        ({"functions": [{"name": "a"}]}, "functions: "),
        ({"echo": True}, "echo: "),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type: the tool type 'web_search'"),
        ({"tools": TOOLS[:1] * 2}, "two tools are named 'a'"),
        ({"tool_choice": "required"}, "tool_choice: a call is required"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema: "),
        ({"top_logprobs": 2}, "top_logprobs: needs logprobs"),
        ({"n": 0}, "n: expected integer >= 1"),
        ({"n": 64} | user("x" * 3_000_000), "n: the choices of this request would take over"),
        ({"max_tokens": 0}, "max_tokens: expected integer >= 1"),
    ],
)
def test_refusals(refusal, fields, words):
    assert words in refusal(PATH, **{"messages": HELLO} | fields)


def test_options_that_ask_for_nothing_are_accepted(sent):
    neutral = {"modalities": ["text"], "ignore_eos": False, "functions": [], "best_of": 1}
    assert sent(PATH, messages=HELLO, **neutral).chat.messages[0].content == "Hello"


def test_choices_have_their_own_seeds_and_calls_and_share_a_prompt(coordinator, worker):
    worker.script = [ACCEPT, call("a", "{}"), call("b", "{}"), finish("TOOL_CALLS")]
    completions = openai_client(coordinator.url).chat.completions
    options = {"model": worker.model, "messages": HELLO, "n": 3, "seed": 5}
    with completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, completions.create(**options)):
        assert [choice.index for choice in reply.choices] == [0, 1, 2]
        calls = [call for choice in reply.choices for call in choice.message.tool_calls]
        assert [call.function.name for call in calls] == list("ababab")
        assert len({call.id for call in calls}) == 6
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (10, 15)
    seeds = {request.sampling.seed for request in worker.requests}
    assert len(seeds) == 3
    assert 5 in seeds


def test_logprobs_cover_the_content(scripted):
    completions = openai_client(scripted().url).chat.completions
    options = chat_body("harmony", logprobs=True, top_logprobs=3)
    with completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, completions.create(**options)):
        entries = reply.choices[0].logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == ANSWER
        assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].token == e.token for e in entries)


def test_the_reasoning_field_can_be_renamed(tuned_coordinator, stream):
    with ScriptedWorker(tuned_coordinator) as worker:
        worker.script = [ACCEPT, say(reasoning="Hm."), finish()]
        text = tuned_coordinator.http.post(PATH, json=chat_body(worker.model, stream=stream)).text
    assert '"reasoning":"Hm."' in text
    assert "reasoning_content" not in text


def test_a_header_chooses_the_reasoning_field(coordinator, worker, tuned_coordinator, stream):
    def ask(server, worker, field):
        worker.script = [ACCEPT, say(reasoning="Hm."), finish()]
        body, headers = chat_body(worker.model, stream=stream), {"X-Tutti-Reasoning-Field": field}
        return server.http.post(PATH, json=body, headers=headers)

    def fields(response):
        return re.findall(r'"(\w+)":"Hm."', response.text)

    assert fields(ask(coordinator, worker, "")) == ["reasoning_content"]
    assert fields(ask(coordinator, worker, "Reasoning")) == ["reasoning"]
    with ScriptedWorker(tuned_coordinator) as other:
        assert fields(ask(tuned_coordinator, other, "reasoning_content")) == ["reasoning_content"]
    refused = ask(coordinator, worker, "thinking")
    assert (refused.status_code, len(worker.requests)) == (400, 2)
    assert "X-Tutti-Reasoning-Field: 'thinking' is not one of" in refused.text


def test_a_message_has_a_refusal(coordinator, worker, stream):
    response = coordinator.http.post(PATH, json=chat_body(worker.model, stream=stream))
    assert response.text.count('"refusal":null') == 1


def test_a_stream_ends_with_done_and_has_usage_only_if_asked(coordinator, worker):
    response = coordinator.http.post(PATH, json=chat_body(worker.model, stream=True))
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("\n\ndata: [DONE]\n\n")
    assert '"usage"' not in response.text
    assert response.text.count('"role"') == 1
