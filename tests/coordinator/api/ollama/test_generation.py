import pytest

from tests.support.clients import ollama_client
from tutti_proto import generation_pb2 as pb

HELLO = [{"role": "user", "content": "Hello"}]


def test_generate_reasons_and_answers(scripted, stream):
    reply = ollama_client(scripted().url).generate("think", "t-reason-answer", stream=stream)
    lines = list(reply) if stream else [reply]
    assert "".join(line.thinking or "" for line in lines) == "Half of ninety."
    assert "".join(line.response for line in lines) == "Forty-five."
    assert lines[-1].eval_count / lines[-1].eval_duration > 0


def test_no_prompt_loads_the_model(scripted):
    client = ollama_client(scripted().url)
    assert client.generate("think").done_reason == client.chat("think").done_reason == "load"


def test_streaming_is_the_default(coordinator, worker):
    response = coordinator.http.post("/api/chat", json={"model": worker.model, "messages": HELLO})
    assert response.headers["content-type"].startswith("application/x-ndjson")
    assert len(response.text.splitlines()) == 2


def test_options_reach_the_worker(sent):
    options = {"num_predict": 7, "repeat_penalty": 1.5, "stop": ["x"], "num_ctx": 2048}
    request = sent(
        "/api/generate", prompt="Hello", system="Be brief.", format="json", options=options
    )
    assert (request.max_tokens, request.stop) == (7, ["x"])
    assert request.sampling == pb.Sampling(repetition_penalty=1.5)
    assert request.response_schema == '{"type":"object"}'
    assert [message.content for message in request.chat.messages] == ["Be brief.", "Hello"]


def test_raw_skips_the_template(sent):
    request = sent("/api/generate", prompt="<s>Hello", raw=True, options={"num_predict": -1})
    assert (request.raw.text, request.HasField("max_tokens")) == ("<s>Hello", False)


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("/api/chat", {"messages": [HELLO[0] | {"images": ["AA=="]}]}, "messages[0].images[0]: "),
        ("/api/chat", {"messages": HELLO, "options": {"mirostat": 2}}, "options.mirostat: "),
        ("/api/chat", {"messages": HELLO, "format": "yaml"}, "format: 'yaml' is not one of"),
        ("/api/chat", {"keep_alive": 0}, "keep_alive: unloading by request is not supported"),
        ("/api/generate", {"prompt": "a", "images": ["AA=="], "raw": True}, "images: "),
        ("/api/generate", {"prompt": "a", "suffix": "b"}, "suffix: "),
        ("/api/generate", {"prompt": "a", "context": [1]}, "context: "),
    ],
)
def test_refusals(refusal, path, fields, words):
    assert words in refusal(path, **fields)
