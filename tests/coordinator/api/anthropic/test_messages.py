import json

import pytest

from tests.support.clients import anthropic_client
from tests.support.fake_worker import ACCEPT, ScriptedWorker, call, finish, say
from tutti_proto import generation_pb2 as pb

PATH = "/v1/messages"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def test_a_body_like_claude_codes(sent):
    use = {"type": "tool_use", "id": "toolu_1", "name": "Read", "input": {"path": "a"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("No such file")]}
    thought = {"type": "thinking", "thinking": "Look.", "signature": "x"}
    request = sent(
        PATH + "?beta=true",
        system=[text("x-anthropic-billing-header: cch=1f3;"), text("Be brief.")],
        messages=[
            {"role": "user", "content": [text("Read"), text("a")]},
            {"role": "assistant", "content": [thought, {"type": "redacted_thinking"}]},
            {"role": "assistant", "content": [text("Reading."), use]},
            {"role": "user", "content": [text("Hurry."), result | {"is_error": True}]},
            {"role": "system", "content": "Two steps remain."},
        ],
        tools=[{"name": "Read", "input_schema": {"type": "object"}}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        max_tokens=32000,
        metadata={"user_id": "u"},
        context_management={"edits": []},
    )
    read = pb.ToolCall(id="toolu_1", name="Read", arguments='{"path":"a"}')
    assert list(request.chat.messages) == [
        pb.Message(role="ROLE_SYSTEM", content="Be brief."),
        pb.Message(role="ROLE_USER", content="Read\na"),
        pb.Message(role="ROLE_ASSISTANT", reasoning="Look.", content="Reading.", calls=[read]),
        pb.Message(role="ROLE_TOOL", content="Error: No such file", call_id="toolu_1", name="Read"),
        pb.Message(role="ROLE_USER", content="Hurry."),
        pb.Message(role="ROLE_SYSTEM", content="Two steps remain."),
    ]
    assert (request.tool_choice, request.single_call) == (pb.TOOL_CHOICE_REQUIRED, True)


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def test_text_documents_and_search_results_are_read(sent):
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "Body"}}
    found = {"type": "search_result", "source": "S", "title": "U", "content": [text("Hit")]}
    request = sent(PATH, **HELLO | user(document, found))
    assert request.chat.messages[0].content == "T\nBody\nU\nS\nHit"


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
SERVER_RESULT = {"type": "web_search_tool_result", "content": {"type": "error"}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (user(IMAGE), "Could not process image in messages[0].content[0]: "),
        (user({"type": "document"}), "messages[0].content[0].source: expected an object"),
        (user(SERVER_RESULT), "'web_search_tool_result' content is not supported"),
        (user({"type": "tool_use"}), "does not belong in this role"),
        ({"tools": [{"type": "function"}]}, "tools[0].type: "),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers: this option is not supported"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name: this field is required"),
        ({"max_tokens": None}, "max_tokens: expected integer"),
        ({"messages": []}, "messages: "),
    ],
)
def test_refusals(refusal, fields, words):
    assert words in refusal(PATH, **HELLO | fields)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (finish(), ("end_turn", None)),
        (finish(stop_string="END"), ("stop_sequence", "END")),
        (finish("LENGTH"), ("max_tokens", None)),
        (finish("LENGTH", completion_tokens=4), ("model_context_window_exceeded", None)),
        (finish("REPETITION", completion_tokens=4), ("max_tokens", None)),
    ],
)
def test_stop_reasons(coordinator, worker, ending, expected):
    worker.script = [ACCEPT, say(content="Hi"), ending]
    reply = anthropic_client(coordinator.url).messages.create(model=worker.model, **HELLO)
    assert (reply.stop_reason, reply.stop_sequence) == expected
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == (6, 4)


def test_blocks_keep_their_order_streamed_and_whole(coordinator, worker):
    steps = [
        say(reasoning="a", content="b"),
        say(reasoning="c"),
        call("f", '{"x": [1'),
        say(content="d"),
    ]
    worker.script = [ACCEPT, *steps, finish("TOOL_CALLS")]
    messages = anthropic_client(coordinator.url).messages
    with messages.stream(model=worker.model, **HELLO) as stream:
        streamed = stream.get_final_message()
    for reply in (streamed, messages.create(model=worker.model, **HELLO)):
        a, b, c, use, d = reply.content
        assert a.thinking + b.text + c.thinking + d.text == "abcd"
        assert use.input == {"_raw": '{"x": [1'}


READ = {"name": "Read", "input_schema": {"type": "object"}}


@pytest.mark.parametrize("kind", ["web_search_20250305", "bash_20250124", "tool_search_tool_bm25"])
def test_anthropics_tool_is_left_out_unless_it_is_forced(coordinator, worker, refusal, kind):
    theirs = {"type": kind, "name": "theirs"}
    create = anthropic_client(coordinator.url).messages.create
    for choice in ({"type": "auto"}, {"type": "any"}, {"type": "tool", "name": "Read"}):
        reply = create(model=worker.model, tools=[READ, theirs], tool_choice=choice, **HELLO)
        assert [tool.name for tool in worker.requests[-1].tools] == ["Read"]
        [warning] = reply.tutti["warnings"]
        assert warning.startswith(f"tools[1]: {kind} was left out")
    named = {"type": "tool", "name": "theirs"}
    assert kind in refusal(PATH, tools=[READ, theirs], tool_choice=named, **HELLO)
    assert kind in refusal(PATH, tools=[theirs], tool_choice={"type": "any"}, **HELLO)


def test_disabled_thinking_is_hidden_yet_restored(coordinator, stream):
    messages = anthropic_client(coordinator.url).messages
    with ScriptedWorker(coordinator, toggleable=False) as worker:
        steps = [say(reasoning="a", content="b"), say(reasoning="c", content="d")]
        worker.script = [ACCEPT, *steps, call("Read", "{}"), finish("TOOL_CALLS")]
        body = HELLO | {"model": worker.model, "thinking": {"type": "disabled"}, "tools": [READ]}
        if stream:
            with messages.stream(**body) as events:
                reply = events.get_final_message()
        else:
            reply = messages.create(**body)
        said, use = reply.content
        assert (said.text, use.name) == ("bd", "Read")
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "Done."}
        turns = [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
        ]
        messages.create(**body | {"messages": HELLO["messages"] + turns})
    assert worker.requests[-1].chat.messages[1].reasoning == "ac"


def test_hidden_thinking_keeps_the_stream_alive(coordinator, worker):
    worker.script = [ACCEPT, say(reasoning="Hm."), say(content="Hi."), finish()]
    body = {"model": worker.model, "stream": True, "thinking": {"type": "disabled"}, **HELLO}
    before, _, _ = coordinator.http.post(PATH, json=body).text.partition("content_block_start")
    assert "event: ping" in before


def test_each_event_is_named_and_each_block_closed(coordinator, worker):
    body = {"model": worker.model, "stream": True, **HELLO}
    events = [
        e.split("\n") for e in coordinator.http.post(PATH, json=body).text.strip().split("\n\n")
    ]
    names = [name.removeprefix("event: ") for name, _ in events]
    assert names == [json.loads(data.removeprefix("data: "))["type"] for _, data in events]
    block = [f"content_block_{step}" for step in ("start", "delta", "stop")]
    assert names == ["message_start", *block, "message_delta", "message_stop"]
