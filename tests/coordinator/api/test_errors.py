"""Bad requests get their API's own error shape, over real HTTP."""

import json
import socket
import urllib.error
import urllib.request

import pytest

from coordinator.api import ENDPOINTS
from coordinator.api.limits import MAX_BODY_BYTES
from tests.support.fake_worker import fail
from tests.support.models import chat_body
from tests.support.processes import TIMEOUT

POSTS = [endpoint.path for endpoint in ENDPOINTS if endpoint.body]


@pytest.mark.parametrize("path", POSTS)
def test_every_endpoint_refuses_what_is_no_request(coordinator, path):
    for data in (b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b'{"model": 1}', b"[" * 100_000):
        response = coordinator.http.post(path, content=data)
        assert (response.status_code, "error" in response.json()) == (400, True), data


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": 5}, "messages: expected "),
        ({"messages": [{"content": "Hello"}]}, "messages[0].role: this field is required"),
        ({"messages": [{"role": "usr", "content": ""}]}, "messages[0].role: 'usr' is not one of"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages[0].content: expected string"),
        ({"temperature": "0.7"}, "temperature: expected number or null, got string"),
        ({"temperature": True}, "temperature: expected number or null, got boolean"),
        ({"temperature": float("nan")}, "temperature: expected a finite number"),
        ({"top_p": float("inf")}, "top_p: expected a finite number"),
        ({"top_p": 10**350}, "top_p: "),
        ({"top_k": 1.5}, "top_k: expected integer"),
        ({"stream": "yes"}, "stream: expected boolean"),
        ({"logit_bias": {"the": 1}}, "logit_bias: 'the' is not a token id"),
        ({"loop_guard": {"max_peroid": 1}}, "loop_guard: object contains unknown field max_peroid"),
    ],
)
def test_the_field_is_named(coordinator, worker, dialect, fields, words):
    body = dialect.translate(chat_body(worker.model, **fields))
    response = coordinator.http.post(dialect.path, content=json.dumps(body))
    if dialect.name == "ollama" and fields == {"temperature": -1}:  # which is greedy there
        assert (response.status_code, worker.requests[0].sampling.temperature) == (200, 0)
        return
    assert response.status_code == 400
    words = words.replace("messages", "input") if dialect.name == "responses" else words
    assert words in dialect.message_of(response.json())


def test_only_ollama_takes_a_negative_temperature(coordinator, worker, dialect):
    body = dialect.translate(chat_body(worker.model, temperature=-1))
    response = coordinator.http.post(dialect.path, json=body)
    refused = dialect.name != "ollama"
    assert response.status_code == (400 if refused else 200)
    assert ("temperature: expected number >= 0" in response.text) == refused


def test_an_unknown_model_lists_the_known(coordinator, worker, dialect, stream):
    body = dialect.translate(chat_body("nonesuch"))
    with pytest.raises(dialect.error, match=f"'nonesuch' does not exist.*{worker.model}") as caught:
        dialect.ask(coordinator.url, body, stream)
    assert caught.value.status_code == 404


def test_a_wrong_method_or_route(coordinator, dialect):
    response = coordinator.http.put(dialect.path)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert f"PUT {dialect.path}" in dialect.message_of(response.json())
    response = coordinator.http.post(f"{dialect.path}/no/such/route")
    assert response.status_code == 404
    assert "/openapi.json" in dialect.message_of(response.json())


def test_a_wrong_key(tuned_coordinator, dialect):
    response = tuned_coordinator.http.post(dialect.path, headers={"Authorization": "Bearer no"})
    assert response.status_code == 401
    assert dialect.message_of(response.json())


def test_a_client_that_sends_all_before_it_reads_gets_its_413(coordinator, dialect):
    request = urllib.request.Request(coordinator.url + dialect.path, b" " * (MAX_BODY_BYTES + 1))
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(request, timeout=TIMEOUT)
    assert caught.value.code == 413
    assert "32 MiB" in caught.value.read().decode()


def test_the_limit_holds_without_a_declared_length(coordinator, worker):
    body = json.dumps(chat_body(worker.model)).encode()
    for extra, status in ((0, 200), (1, 413)):
        chunks = iter([body, b" " * (MAX_BODY_BYTES - len(body) + extra)])
        assert coordinator.http.post("/v1/chat/completions", content=chunks).status_code == status


def test_a_client_that_asks_first_need_not_send_the_body(coordinator):
    head = "POST /api/chat HTTP/1.1\r\nHost: 127.0.0.1\r\nExpect: 100-continue\r\n"
    with socket.create_connection(("127.0.0.1", coordinator.port), TIMEOUT) as connection:
        connection.sendall(f"{head}Content-Length: {MAX_BODY_BYTES + 1}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_compressed_body_is_refused_by_name(coordinator, dialect):
    response = coordinator.http.post(dialect.path, headers={"Content-Encoding": "gzip"})
    assert response.status_code == 415
    assert "gzip" in dialect.message_of(response.json())


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/v1/chat/completions", "response_format"),
        ("/v1/messages", "output_config.format"),
        ("/api/chat", "format"),
    ],
)
def test_a_workers_refusal_names_the_dialects_field(coordinator, worker, path, name):
    worker.script = [fail("INVALID", "response_format has a broken $ref", "response_format")]
    response = coordinator.http.post(path, json=chat_body(worker.model, max_tokens=1))
    assert response.status_code == 400
    assert f'"{name} has a broken $ref"' in response.text
