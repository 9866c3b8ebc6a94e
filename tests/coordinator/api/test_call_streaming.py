"""Long calls reach the client libraries in pieces."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.api.responses.tools import InputDecoder
from tests.support.agents import FILE, long_call_body
from tests.support.clients import Chat, Messages, Ollama, Responses, ResponsesClient, events_in
from tests.support.fake_worker import ACCEPT, call, fail, finish, say
from tests.support.models import chat_body
from tutti_proto.generation_pb2 import CallPiece

STREAMING = [Chat(), Messages(), Responses()]
TEXT = 'A "line"\\ é 🌊\n' * 3
ARGUMENTS = json.dumps({"input": TEXT})
CUSTOM = [{"type": "custom", "name": "write"}]


@pytest.fixture(params=STREAMING, ids=lambda dialect: dialect.name)
def dialect(request):
    return request.param


def pieces(arguments, name="write", size=7):
    texts = [arguments[at : at + size] for at in range(0, len(arguments), size)]
    return [say(call_piece=CallPiece(name=name))] + [
        say(call_piece=CallPiece(arguments=text)) for text in texts
    ]


def test_only_streams_that_have_call_deltas_ask_for_pieces(coordinator, worker, stream):
    for dialect in (*STREAMING, Ollama()):
        dialect.ask(coordinator.url, dialect.translate(chat_body(worker.model)), stream)
        assert worker.requests[-1].call_pieces == (stream and dialect.name != "ollama")


def test_pieces_and_whole_calls_mix(coordinator, worker, dialect):
    worker.script = [ACCEPT, say(content="First."), call("look", "{}")]
    worker.script += [*pieces(ARGUMENTS[:-9]), call("write", ARGUMENTS)] * 2
    worker.script += [call("look", '{"a":1}'), finish("TOOL_CALLS")]
    reply = dialect.ask(coordinator.url, dialect.translate(chat_body(worker.model)), stream=True)
    assert (reply["content"], reply["finish"]) == ("First.", "tool_calls")
    assert [(each["name"], each["arguments"]) for each in reply["tool_calls"]] == [
        ("look", {}),
        *[("write", {"input": TEXT})] * 2,
        ("look", {"a": 1}),
    ]


def test_a_piece_is_sent_before_its_call_ends(coordinator, worker, dialect):
    worker.script = [ACCEPT, *pieces('{"a": "begun', size=99)]
    with dialect.events(coordinator.url, dialect.translate(chat_body(worker.model))) as events:
        assert any("begun" in event.to_json() for event in events)


def test_a_call_cut_by_the_limit_ends_with_length(coordinator, worker, dialect):
    worker.script = [ACCEPT, call("look", "{}"), *pieces(ARGUMENTS[:30]), finish("LENGTH")]
    body = dialect.translate(chat_body(worker.model, max_tokens=5))
    assert dialect.ask(coordinator.url, body, stream=True)["finish"] == "length"


def test_an_unreadable_call_raises_in_the_client(coordinator, worker, dialect):
    worker.script = [ACCEPT, *pieces(ARGUMENTS[:30]), fail("UNREADABLE_CALL", "cannot be read")]
    with pytest.raises(dialect.error, match="cannot be read"):
        dialect.ask(coordinator.url, dialect.translate(chat_body(worker.model)), stream=True)


def test_a_call_of_20000_tokens_is_assembled_exactly(coordinator, worker, dialect):
    file = {"text": "".join(f'"{n}é\n' for n in range(10_000))}
    arguments = json.dumps(file, ensure_ascii=False)
    updates = pieces(arguments, size=len(arguments) // 200)
    for update in updates:
        update.tokens[:] = [1] * 100
    worker.script = [ACCEPT, *updates, call("write", arguments), finish("TOOL_CALLS")]
    reply = dialect.ask(coordinator.url, dialect.translate(chat_body(worker.model)), stream=True)
    assert reply["tool_calls"] == [{"name": "write", "arguments": file}]


@pytest.mark.parametrize("model", ["think", "harmony"])
def test_a_real_workers_long_call(agent_runner, dialect, model):
    body = dialect.translate(long_call_body(model))
    streamed, whole = (dialect.ask(agent_runner.url, body, stream) for stream in (True, False))
    assert streamed["tool_calls"] == whole["tool_calls"] == [{"name": "write", "arguments": FILE}]
    assert streamed["finish"] == "tool_calls"
    # Only pieces can bring the start of a call that never ends.
    cut = dialect.translate(long_call_body(model, max_tokens=200))
    reply = dialect.ask(agent_runner.url, cut, stream=True)
    assert (reply["finish"], [each["name"] for each in reply["tool_calls"]]) == (
        "length",
        ["write"],
    )


@pytest.fixture
def api(coordinator, worker):
    return ResponsesClient(coordinator, worker)


@pytest.mark.parametrize("arguments", [ARGUMENTS, json.dumps({"renamed": TEXT})])
def test_a_custom_tools_input_streams_as_plain_text(api, arguments):
    api.will([*pieces(arguments), call("write", arguments)])
    assert api.create(stream=True, tools=CUSTOM)["output"][0]["input"] == TEXT


@given(st.text(st.sampled_from('a"\\\n/é🌊\x01u'), max_size=12), st.booleans(), st.integers(1, 9))
def test_any_split_of_an_input_decodes_to_it(text, escaped, size):
    arguments, decoder = (
        json.dumps({"input": text, "why": "b"}, ensure_ascii=escaped),
        InputDecoder(),
    )
    parts = [decoder.decode(arguments[at : at + size]) for at in range(0, len(arguments), size)]
    assert "".join(parts) == text


def test_an_input_that_the_model_replaces_is_an_error(api):
    arguments = '{"input": "one", "input": "two"}'
    api.will([*pieces(arguments), call("write", arguments)])
    *_, error, failed = events_in(api.post(stream=True, tools=CUSTOM))
    assert (error["code"], failed["type"]) == ("unreadable_call", "response.failed")


def test_a_cut_input_is_never_done_nor_part_of_the_next_prompt(api):
    api.will([*pieces('{"input": "rm -r /tmp'), finish("LENGTH")], [say(content="Sorry.")])
    events = events_in(api.post(stream=True, tools=CUSTOM))
    assert not [event for event in events if event["type"].endswith(".done")]
    response = events[-1]["response"]
    assert [(item["status"], item["input"]) for item in response["output"]] == [
        ("incomplete", "rm -r /tmp")
    ]
    api.create("Again.", previous_response_id=response["id"])
    assert api.messages() == [("user", "Hello"), ("user", "Again.")]


def test_a_tool_search_comes_whole(api):
    api.will([*pieces(ARGUMENTS, "tool_search"), call("tool_search", ARGUMENTS)])
    response = api.create(stream=True, tools=[{"type": "tool_search", "execution": "client"}])
    assert [item["arguments"] for item in response["output"]] == [{"input": TEXT}]
