"""Bodies as agents and other servers' clients send them, through a real worker."""

import json
from pathlib import Path

import pytest

from tests.support.models import chat_body

CASES = json.loads(Path(__file__).with_name("agent_bodies.json").read_text())
DROP_IN = json.loads(Path(__file__).with_name("drop_in_bodies.json").read_text())
LOOSE = {"type": "object", "dependencies": {"a": ["b"]}}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_body(agent_runner, case):
    body = case["body"] | {"model": case["model"], "temperature": 0, "max_tokens": 32}
    response = agent_runner.http.post(case["route"], json=body)
    assert response.status_code == 200, response.text
    warnings = response.json()["tutti"]["warnings"]
    assert [case.get("warns", "") in each for each in warnings] == [True] * ("warns" in case)
    # Only Chat Completions has a route that renders. Elsewhere the model repeats its cue.
    if case["route"] == "/v1/responses":
        prompt = response.json()["output"][-1]["content"][0]["text"]
    elif case["route"] == "/v1/messages":
        prompt = response.json()["content"][-1]["text"]
    else:
        prompt = agent_runner.http.post("/apply-template", json=body).json()["prompt"]
    assert [text for text in case.get("prompt_has", []) if text not in prompt] == []


@pytest.mark.parametrize("case", DROP_IN, ids=lambda case: case["id"])
def test_a_body_that_another_server_takes(agent_runner, case):
    response = agent_runner.http.post(agent_runner.url + case["route"], json=case["body"])
    assert response.status_code == 200, response.text


def test_an_ollama_chat_may_outgrow_the_context(agent_runner):
    text = "The tide turns twice a day. " * 40
    turns = [{"role": role, "content": text} for role in ("user", "assistant")] * 8
    body = {"model": "think", "messages": [*turns, {"role": "user", "content": "Say hello."}]}
    response = agent_runner.http.post("/api/chat", json=body | {"stream": False})
    assert response.status_code == 200, response.text


def test_a_keyword_that_cannot_be_enforced_is_refused_only_if_strict(agent_runner, dialect):
    def ask(strict):
        wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": LOOSE}}
        wanted["json_schema"] |= {"strict": True} if strict else {}
        body = chat_body("think", response_format=wanted, max_tokens=8, stream=False)
        return agent_runner.http.post(dialect.path, json=dialect.translate(body))

    assert ["dependencies" in each for each in ask(False).json()["tutti"]["warnings"]] == [True]
    if dialect.name in ("chat", "responses"):  # the others have no `strict`
        refused = ask(True)
        assert (refused.status_code, "dependencies" in refused.text) == (400, True)
