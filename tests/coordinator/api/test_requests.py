"""Bodies as real clients send them, on both engines."""

import json

import pytest

from tests.support.models import REQUESTS


@pytest.mark.parametrize("model", ["harmony", "think"])
@pytest.mark.parametrize("case", REQUESTS, ids=lambda case: case["id"])
def test_request(scripted, engine_name, model, case):
    http = scripted(engine_name).http
    body = json.dumps(case["body"] | {"model": model})
    response = http.post("/v1/chat/completions", content=body)
    assert response.status_code == case["status"], response.text
    if case["status"] != 200:
        assert case["mentions"] in response.json()["error"]["message"]
        return
    assert '"finish_reason":"' in response.text
    prompt = http.post("/apply-template", content=body).json()["prompt"]
    assert [text for text in case.get("prompt_has", []) if text not in prompt] == []


def test_a_prompt_over_the_context(scripted, dialect, stream):
    messages = [{"role": "user", "content": "\x01" * 33_000}]
    body = dialect.translate({"model": "harmony", "messages": messages})
    words = r"prompt is too long: \d+ tokens > \d+ maximum"
    with pytest.raises(dialect.error, match=words) as caught:
        dialect.ask(scripted().url, body, stream)
    assert caught.value.status_code == 400
    if dialect.name == "chat":
        assert caught.value.code == "context_length_exceeded"
