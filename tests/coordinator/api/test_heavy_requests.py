"""Requests that are small to send and heavy to serve, beside a stream on a real worker."""

import json
import socket

from tests.support.agents import Bystander
from tests.support.clients import DIALECTS
from tests.support.generation import closed
from tests.support.models import ANSWER, chat_body

TEXT = {"type": "string"}
COUNTING = {"messages": "/v1/messages/count_tokens", "responses": "/v1/responses/input_tokens"}


def test_a_description_that_indenting_would_multiply(agent_runner):
    schema = TEXT | {"description": "\n" * 120_000}
    for _ in range(25):
        schema = closed(inner=schema)
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    with Bystander(agent_runner, "harmony"):
        for dialect in DIALECTS:
            body = dialect.translate(chat_body("harmony", tools=tools))
            for path in {dialect.path, COUNTING.get(dialect.name, dialect.path)}:
                response = agent_runner.http.post(path, json=body)
                assert response.status_code == 400, path
                assert "prompt is too long: writing out" in response.text


def test_stop_strings_with_long_false_starts(agent_runner):
    stops = [ANSWER + f"{n:02}".ljust(1000, "x") for n in range(64)]
    with Bystander(agent_runner, "harmony"):
        for dialect in DIALECTS:
            body = dialect.translate(chat_body("harmony", stop=stops))
            assert dialect.ask(agent_runner.url, body, stream=True)["content"] == ANSWER


def test_a_slow_schema_and_clients_that_stall_or_flood(agent_runner):
    patterns = {f"^k{n}_[a-z]+$": TEXT for n in range(900)}
    schema = closed() | {"patternProperties": patterns}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    body = json.dumps({"model": "harmony", "prompt": "x", "response_format": wanted})
    address = ("127.0.0.1", agent_runner.port)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
    with (
        Bystander(agent_runner, "harmony"),
        socket.create_connection(address) as in_head,
        socket.create_connection(address) as in_body,
        socket.create_connection(address) as flood,
    ):
        in_head.sendall(head)
        in_body.sendall(head + b"\r\n{")
        flood.sendall(head + b"X: " + b"x" * 8_000_000)
        assert flood.recv(12) == b"HTTP/1.1 431"
        response = agent_runner.http.post("/v1/completions", content=body)
        assert (response.status_code, "more than 2 seconds" in response.text) == (400, True)
