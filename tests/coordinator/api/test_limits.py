"""Large bodies, and bodies that would grow, get their answer and harm no other request."""

import json

import pytest

from coordinator.api.limits import MAX_CALLS, MAX_KEYS, MAX_VALUES
from tests.support.agents import Bystander, repeated_name
from tests.support.clients import PATH, ResponsesClient, user
from tests.support.models import REQUESTS, chat_body

CHAT = "/v1/chat/completions"
PADDING = b" " * (1 << 20)  # so that a child process parses the body


@pytest.fixture
def api(coordinator, worker):
    return ResponsesClient(coordinator, worker)


def test_a_name_that_results_would_repeat_is_counted_first(coordinator, worker, dialect):
    def post(results):
        body = repeated_name(dialect.path, results=results) | {"model": worker.model}
        return coordinator.http.post(dialect.path, json=body)

    refused = post(3000)
    assert (refused.status_code, worker.requests) == (413, [])
    assert "results repeat would take over 32 MiB" in refused.text
    assert post(3).status_code == 200


def test_references_count_with_their_items_size(api):
    stored = api.create([user("a" * 1_000_000)])
    reference = {"id": api.responses.input_items.list(stored["id"]).data[0].id}
    assert api.post([reference] * 3, store=False).status_code == 200
    refused = api.post([reference] * 3000)
    assert (refused.status_code, len(api.worker.requests)) == (413, 2)
    assert refused.json()["error"]["message"].startswith("input[33]: the stored items")


def test_a_stored_history_cannot_grow_without_end(api):
    # The model does not get the summary of reasoning that has content, but the store does.
    turn = [{"type": "reasoning", "content": "Hm."}, user("Hi")]
    turn[0]["summary"] = [{"type": "summary_text", "text": "a" * 17_000_000}]
    previous, statuses = None, []
    for _ in range(3):
        response = api.post(turn, previous_response_id=previous)
        previous = response.json().get("id")
        statuses.append(response.status_code)
    assert statuses == [200, 200, 413]
    assert response.json()["error"]["param"] == "previous_response_id"


def test_a_namespace_that_its_tools_would_repeat(api):
    members = [{"type": "function", "name": "f"}] * 50_000
    response = api.post(tools=[{"type": "namespace", "name": "海" * 256, "tools": members}])
    assert (response.status_code, response.json()["error"]["param"]) == (413, "tools[0]")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"n": 64, "messages": [user("")] * 2000}, "n: the choices of this request would take"),
        ({"n": 64, "messages": [user("a" * 3_000_000)]}, "would take over 128 MiB"),
        ({"model": "claude-" + "m" * 2000}, "model: expected at most 1024 characters"),
        ({"unknown": [0] * (MAX_VALUES + 1)}, "holds over 2,000,000 values"),
        ({"unknown": dict.fromkeys(range(MAX_KEYS), 0)}, "holds over 300,000 keys"),
        (
            {
                "messages": [
                    {
                        "role": "assistant",
                        "tool_calls": [{"function": {"name": "f"}}] * (MAX_CALLS + 1),
                    }
                ]
            },
            "at most 20000 tool calls",
        ),
    ],
    ids=["entries", "bytes", "model", "values", "keys", "calls"],
)
def test_counts(refusal, fields, words):
    assert words in refusal(CHAT, **{"messages": [user("Hi")]} | fields)


def test_a_large_body_is_read_like_a_small_one(coordinator, worker):
    odd = [{"seed": 10**30, "max_tokens": 5.0}, {"top_p": 10**350}, {"top_p": float("nan")}]
    bodies = [case["body"] for case in REQUESTS] + [chat_body(text="\ud83c é") | f for f in odd]
    for index, body in enumerate(bodies):
        data = json.dumps(body | {"model": worker.model, "stream": False}).encode()
        large = (data + PADDING).decode().encode("utf-8" if index % 4 else "utf-16")
        outcomes = []
        for content in (data, large):
            worker.requests.clear()
            response = coordinator.http.post(CHAT, content=content)
            for request in worker.requests:
                request.id, request.trace_id = 0, ""
            outcomes.append((response.json().get("error"), list(worker.requests)))
        assert outcomes[0] == outcomes[1], body


def test_the_largest_bodies_leave_a_real_workers_streams_alone(agent_runner):
    start = b'{"model": "think", "messages": [{"role": "user", "content": "%b"}], "x": [%bNaN]}'
    bodies = {
        "2,000,000 values": start % (b"Hi", b"0," * 15_000_000),
        "x[0]: expected a finite number": start % (rb"\ud800" * 1_000_000, b""),
        "prompt is too long": (start % (b"The tide turns. " * 750_000, b"")).replace(b"NaN", b""),
    }
    with Bystander(agent_runner, "think"):
        for words, body in bodies.items():
            response = agent_runner.http.post(CHAT, content=body)
            assert (response.status_code, words in response.text) == (400, True), response.text
        for path in (CHAT, PATH):
            body = repeated_name(path) | {"model": "think"}
            assert agent_runner.http.post(path, json=body).status_code == 413
