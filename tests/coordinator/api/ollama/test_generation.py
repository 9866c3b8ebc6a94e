import pytest

from tests.support.clients import ollama_client
from tests.support.fake_worker import ScriptedWorker
from tests.support.models import scripted_model
from tests.support.processes import Runner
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
    ("options", "sampling"),
    [
        ({"temperature": -1, "top_k": -5}, {"temperature": 0, "top_k": 0}),
        ({"temperature": 2.5, "top_p": 1.5}, {"temperature": 2.5, "top_p": 1}),
        ({"min_p": -1, "presence_penalty": 3}, {"min_p": 0, "presence_penalty": 3}),
        ({"repeat_penalty": 0, "repeat_last_n": -7}, {"repetition_penalty": 1}),
    ],
)
def test_options_may_be_any_number(sent, options, sampling):
    assert sent("/api/chat", messages=HELLO, options=options).sampling == pb.Sampling(**sampling)


def test_roles_may_be_in_any_letter_case(sent):
    messages = [{"role": role, "content": "a"} for role in ("System", "USER", "Assistant")]
    roles = [message.role for message in sent("/api/chat", messages=messages).chat.messages]
    assert roles == [pb.ROLE_SYSTEM, pb.ROLE_USER, pb.ROLE_ASSISTANT]


def test_field_names_may_be_in_any_letter_case(sent):
    request = sent("/api/chat", Messages=[{"Role": "user", "Content": "Hi"}], Options={"seed": 4})
    assert (request.chat.messages[0].content, request.sampling.seed) == ("Hi", 4)
    assert sent("/api/generate", PROMPT="Hi").chat.messages[0].content == "Hi"


def test_what_outgrows_the_context_loses_its_start_unless_told_not_to():
    turn = [{"role": role, "content": "ebb " * 20} for role in ("user", "assistant")]
    bodies = {
        "/api/chat": {"messages": [*turn * 20, {"role": "user", "content": "t-reason-answer"}]},
        "/api/generate": {"context": [40] * 600, "prompt": "t-reason-answer"},
    }
    with Runner("llamacpp", {"m": scripted_model("think", "llamacpp")}, "--context", 512) as runner:
        for path, body in bodies.items():
            reply = runner.http.post(path, json=body | {"stream": False})
            assert "Forty-five." in reply.text
            assert 128 < reply.json()["prompt_eval_count"] < 512
            assert runner.http.post(path, json=body | {"truncate": False}).status_code == 400


def test_context_carries_a_conversation(scripted, stream):
    def last_line(**fields):
        reply = ollama_client(scripted().url).generate("think", stream=stream, **fields)
        return list(reply)[-1] if stream else reply

    first = last_line(prompt="Hello")
    assert len(first.context) == first.prompt_eval_count + first.eval_count
    second = last_line(prompt="t-reason-answer", context=first.context)
    assert second.context[: len(first.context)] == first.context
    assert second.prompt_eval_count > len(first.context)
    assert last_line(prompt="Hello", raw=True, options={"num_predict": 1}).context is None


@pytest.mark.parametrize("prompt", ["def f(", ""])
def test_a_suffix_fills_in_the_middle(coordinator, prompt):
    with ScriptedWorker(coordinator, infills=True) as worker:
        reply = ollama_client(coordinator.url).generate(worker.model, prompt, suffix="):")
    assert reply.response == "Hi."
    assert worker.requests[0].raw == pb.RawPrompt(text=prompt, infill=pb.Infill(suffix="):"))


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("/api/chat", {"messages": [HELLO[0] | {"images": ["AA=="]}]}, "messages[0].images[0]: "),
        ("/api/chat", {"messages": HELLO, "options": {"mirostat": 2}}, "options.mirostat: "),
        ("/api/chat", {"messages": HELLO, "format": "yaml"}, "format: 'yaml' is not one of"),
        ("/api/chat", {"messages": [{"role": "robot"}]}, "messages[0].role: 'robot' is not one of"),
        ("/api/chat", {"messages": HELLO, "keep_alive": "soon"}, "keep_alive: 'soon' is not a"),
        ("/api/generate", {"prompt": "a", "images": ["AA=="], "raw": True}, "images: "),
        ("/api/generate", {"prompt": "a", "suffix": "b", "context": [1]}, "context: "),
        ("/api/generate", {"prompt": "a", "template": "{{ .Prompt }}!"}, "template: "),
        ("/api/generate", {"prompt": "a", "context": [1], "raw": True}, "context: "),
    ],
)
def test_refusals(refusal, path, fields, words):
    assert words in refusal(path, **fields)
