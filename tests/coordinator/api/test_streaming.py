"""What every dialect does when a reply is slow, large, moved, refused, broken or abandoned."""

import json
import socket
import threading
from itertools import islice
from urllib.parse import unquote

import pytest

from tests.support.clients import Chat, Messages, Responses
from tests.support.fake_worker import ACCEPT, ScriptedWorker, call, fail, finish, say
from tests.support.models import chat_body
from tests.support.processes import TIMEOUT, wait_for
from tutti_proto.generation_pb2 import Accepted, Update


def body_for(dialect, worker, **fields):
    return dialect.translate(chat_body(worker.model, **fields))


def post(server, dialect, worker, stream):
    return server.http.post(dialect.path, json=body_for(dialect, worker, stream=stream))


def json_lines(response):
    lines = [line.removeprefix("data: ") for line in response.text.splitlines()]
    return [json.loads(line) for line in lines if line.startswith("{")]


def stats_in(response):
    """It is in the last event that has one, at the top or in the object that the event holds."""
    events = json_lines(response)
    holders = [each for event in events for each in (event, *event.values())]
    return [each["tutti"] for each in holders if isinstance(each, dict) and "tutti" in each][-1]


def test_a_refusal_has_its_true_status(coordinator, worker, dialect, stream):
    worker.script = [fail("TOO_LONG", "prompt is too long: 5000 tokens > 4096 maximum", "messages")]
    response = post(coordinator, dialect, worker, stream)
    assert response.status_code == 400
    assert dialect.message_of(response.json()) == "prompt is too long: 5000 tokens > 4096 maximum"


def test_a_fault_mid_reply_raises_in_the_client(coordinator, worker, dialect, stream):
    worker.script = [ACCEPT, say(content="Half"), fail("INTERNAL", "the engine broke")]
    with pytest.raises(dialect.error, match="the engine broke"):
        dialect.ask(coordinator.url, body_for(dialect, worker), stream)


def test_a_lost_worker_raises_in_the_client(coordinator, worker, dialect, stream):
    worker.script = [ACCEPT, say(reasoning="Half"), worker.die]
    with pytest.raises(dialect.error, match="mini was lost"):
        dialect.ask(coordinator.url, body_for(dialect, worker), stream)


def test_a_moved_reply_is_unbroken_and_reports_its_nodes(coordinator, worker, dialect, stream):
    spares = []

    def start_a_spare():
        spares.append(ScriptedWorker(coordinator, "spare", name=worker.model))
        spares[0].script = [ACCEPT, say(content="One, two."), finish(cache_sources={"peer": 3})]

    worker.script = [ACCEPT, say(content="One, "), start_a_spare, worker.die]
    response = post(coordinator, dialect, worker, stream)
    with spares[0]:
        assert response.headers["x-tutti-node"] == "mini"
        stats = stats_in(response)
    assert (stats["node"], stats["moves"]) == ("spare", 1)
    assert stats["nodes"] == ["mini", "spare"]
    assert (stats["prompt_tokens"], stats["cached_tokens"]) == (10, 4)
    assert stats["cache_sources"] == {"device": 1, "ram": 0, "disk": 0, "peer": 3}
    assert stats["tokens_per_second"] > 0


def test_a_loop_is_told_from_a_token_limit(coordinator, worker, dialect, stream):
    for reason, expected in (("REPETITION", "repetition"), ("LENGTH", None)):
        worker.script = [ACCEPT, say(content="Again"), finish(reason)]
        assert stats_in(post(coordinator, dialect, worker, stream))["stop_reason"] == expected


def test_any_node_name_fits_in_the_header(coordinator, dialect):
    with ScriptedWorker(coordinator, "Åsa’s Mac 100%") as worker:
        response = post(coordinator, dialect, worker, stream=True)
    assert unquote(response.headers["x-tutti-node"]) == "Åsa’s Mac 100%"


def test_the_header_of_a_reply_pins_a_request_to_its_node(coordinator, worker, dialect):
    def ask(node):
        body = body_for(dialect, worker)
        return coordinator.http.post(dialect.path, json=body, headers={"X-Tutti-Node": node})

    with ScriptedWorker(coordinator, "Åsa", name=worker.model):
        for node in ("%C3%85sa", "mini", "mini", "%C3%85sa"):
            assert ask(node).headers["x-tutti-node"] == node
    assert ask("nonesuch").status_code == 404


def test_keep_alives_come_before_acceptance_and_in_a_pause(tuned_coordinator, dialect):
    turns = threading.Semaphore(0)
    with ScriptedWorker(tuned_coordinator) as worker:
        pause = turns.acquire
        worker.script = [pause, ACCEPT, say(content="First"), pause, call("f", "{}"), finish()]
        body = body_for(dialect, worker, stream=True)
        with tuned_coordinator.http.stream("POST", dialect.path, json=body) as response:
            lines = response.iter_lines()
            next(line for line in lines if dialect.keep_alive in line)
            turns.release()
            next(line for line in lines if "First" in line)
            next(line for line in lines if dialect.keep_alive in line)
            turns.release()
            assert any('"name":"f"' in line for line in lines)


@pytest.mark.parametrize("dialect", [Chat(), Messages(), Responses()], ids=lambda d: d.name)
def test_libraries_pass_keep_alives_on(tuned_coordinator, dialect):
    with ScriptedWorker(tuned_coordinator) as worker:
        worker.script = [ACCEPT, say(content="And then silence")]
        with dialect.events(tuned_coordinator.url, body_for(dialect, worker)) as events:
            next(event for event in events if "And then silence" in event.to_json())
            later = list(islice(events, 5))
    kinds = {getattr(event, "type", None) or event.object for event in later}
    assert kinds <= {"chat.completion.chunk", "content_block_delta", "response.in_progress"}
    assert len(later) == 5


def test_a_workers_warnings_are_in_the_tutti_field(coordinator, worker, dialect, stream):
    assert stats_in(post(coordinator, dialect, worker, stream))["warnings"] == []
    accepted = Update(accepted=Accepted(prompt=range(10), warnings=["`not` was dropped."]))
    worker.script = [accepted, say(content="{}"), finish()]
    assert stats_in(post(coordinator, dialect, worker, stream))["warnings"] == [
        "`not` was dropped."
    ]


def test_the_client_takes_keep_alives_and_late_refusals(tuned_coordinator, dialect, stream):
    def pause():
        threading.Event().wait(0.1)

    with ScriptedWorker(tuned_coordinator) as worker:
        body = body_for(dialect, worker)
        worker.script = [pause, ACCEPT, say(reasoning="Hm."), pause, say(content="Hi."), finish()]
        reply = dialect.ask(tuned_coordinator.url, body, stream)
        assert (reply["reasoning"], reply["content"], reply["finish"]) == ("Hm.", "Hi.", "stop")
        worker.script = [pause, fail("INVALID", "messages: the template raised", "messages")]
        with pytest.raises(dialect.error, match="the template raised"):
            dialect.ask(tuned_coordinator.url, body, stream)


def send_and_hang_up(server, path, body, ready):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(data)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), TIMEOUT) as connection:
        connection.sendall(head.encode() + data)
        ready()


@pytest.mark.parametrize("script", [[], [ACCEPT, say(content="On")]], ids=["waiting", "running"])
def test_a_disconnect_cancels(coordinator, worker, dialect, stream, script):
    worker.script = script
    body = body_for(dialect, worker, stream=stream)
    send_and_hang_up(coordinator, dialect.path, body, worker.wait_for_requests)
    worker.wait_until_all_cancelled()
    assert "Traceback" not in coordinator.output


@pytest.mark.parametrize(
    ("path", "fields", "count"),
    [("/v1/chat/completions", {"n": 3}, 3), ("/v1/embeddings", {"input": "text"}, 1)],
)
def test_a_disconnect_cancels_all_choices_and_embeddings(coordinator, worker, path, fields, count):
    worker.script = []
    body = chat_body(worker.model, **fields)
    send_and_hang_up(coordinator, path, body, lambda: worker.wait_for_requests(count))
    worker.wait_until_all_cancelled()


def test_one_choice_failing_cancels_the_others(coordinator, worker, stream):
    turns = threading.Semaphore(1)
    everyone = lambda: wait_for(lambda: len(worker.requests) == 3)  # noqa: E731
    worker.script = [ACCEPT, everyone, turns.acquire, fail("INTERNAL", "the engine broke")]
    body = chat_body(worker.model, n=3, stream=stream)
    response = coordinator.http.post("/v1/chat/completions", json=body)
    assert "the engine broke" in json_lines(response)[-1]["error"]["message"]
    assert "[DONE]" not in response.text
    wait_for(lambda: len(worker.cancels) == 2, "two cancels")
    turns.release(2)


def test_no_line_is_too_long_for_open_webui(coordinator, worker, dialect):
    text = "\x01" * 100_000  # six bytes each, in JSON
    worker.script = [ACCEPT, say(reasoning=text, content=text), finish()]
    lines = post(coordinator, dialect, worker, stream=True).content.split(b"\n")
    if dialect.name == "responses":  # its closing events must repeat the whole text
        lines = [line for line in lines if b'"delta"' in line]
    assert max(map(len, lines)) < 128 * 1024
    reply = dialect.ask(coordinator.url, body_for(dialect, worker), stream=True)
    assert reply["reasoning"] == reply["content"] == text


def test_text_that_looks_like_framing_stays_text(coordinator, worker, dialect, stream):
    text = 'a\n\ndata: [DONE]\n\nevent: error\r\n{"error": 1}\x85\u2028\u2029\x00 %b %d \\ "'
    arguments = json.dumps({"text": text * 500}, ensure_ascii=False)
    worker.script = [ACCEPT, say(reasoning=text, content=text), call("f", arguments)]
    worker.script.append(finish("TOOL_CALLS"))
    reply = dialect.ask(coordinator.url, body_for(dialect, worker), stream)
    assert reply["reasoning"] == reply["content"] == text
    assert reply["tool_calls"] == [{"name": "f", "arguments": {"text": text * 500}}]
