import json
import threading
import time

import pytest

from tests.support.clients import sse_events
from tests.support.fake_worker import ACCEPT, ScriptedWorker, fail, finish, say
from tests.support.processes import wait_for
from tutti_proto import generation_pb2 as pb

CUE = "h-final-only<|end|><|start|>assistant<|channel|>final<|message|>"
GREETING = "Good morning to you."


def complete(server, model="harmony", path="/completion", **fields):
    body = {"model": model, "prompt": CUE, "temperature": -1} | fields
    return sse_events(server.http.post(path, json=body))


def content_of(events):
    return "".join(event["content"] for event in events)


def tokenize(server, text):
    return server.http.post("/tokenize", json={"model": "harmony", "content": text}).json()[
        "tokens"
    ]


def test_a_reply(scripted, stream):
    events = complete(scripted(), stream=stream, n_probs=2, return_tokens=True, top_k=7)
    last = events[-1]
    assert content_of(events) == GREETING
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    assert (last["stop_type"], last["prompt"], last["truncated"]) == ("eos", CUE, False)
    tokens = [token for event in events for token in event["tokens"]]
    assert last["tokens_predicted"] == len(tokens) == last["timings"]["predicted_n"]
    assert last["tokens_evaluated"] == last["timings"]["prompt_n"] + last["tokens_cached"]
    assert last["generation_settings"].items() >= {"top_k": 7, "temperature": 0}.items()
    entries = [entry for event in events for entry in event.get("completion_probabilities", ())]
    assert [entry["id"] for entry in entries] == tokens[:-1]
    assert all(entry["top_logprobs"][0]["id"] == entry["id"] for entry in entries)


def test_each_way_to_stop(scripted):
    def end(**fields):
        [result] = complete(scripted(), path="/completions", **fields)
        return result["stop_type"], result["stopping_word"], result["tokens_predicted"]

    assert end(stop=[" to"])[:2] == ("word", " to")
    assert end(n_predict=2) == ("limit", "", 2)
    assert end(n_predict=0) == ("limit", "", 0)
    assert end(n_predict=60, ignore_eos=True) == ("limit", "", 60)
    assert content_of(complete(scripted(), grammar='root ::= "ahoy"')) == "ahoy"


def test_every_form_of_a_prompt(scripted):
    head, tail = CUE.split("<|end|>")
    tokens, mixed = tokenize(scripted(), CUE), [head, *tokenize(scripted(), "<|end|>"), tail]
    forms = [CUE, tokens, mixed, {"prompt_string": CUE}]
    for form in (*forms, [CUE]):
        [result] = complete(scripted(), prompt=form)
        assert (result["content"], result["prompt"]) == (GREETING, CUE)
    [results] = complete(scripted(), prompt=forms, n_cmpl=2)
    assert [(each["index"], each["content"]) for each in results] == [
        (i, GREETING) for i in range(8)
    ]


def test_values_that_only_llama_server_takes(sent):
    request = sent("/completion", prompt="a", temperature=5, top_p=1.5, top_k=-3, seed=2**32 - 1)
    assert request.sampling == pb.Sampling(temperature=5, top_p=1, top_k=0)
    assert sent("/completion", prompt="a", temperature=1e308).sampling.temperature == 100


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "prompt: this field is required"),
        ({"prompt": []}, "prompt: expected 1 to 64 items"),
        ({"prompt": [1, [2]]}, "prompt: a list with a token id is one prompt"),
        ({"prompt": [1, "a"] * 3000}, "prompt: expected at most 4096"),
        ({"prompt": {"prompt_string": "a", "multimodal_data": ["x"]}}, "prompt.multimodal_data: "),
    ],
)
def test_refusals(refusal, fields, words):
    assert words in refusal("/completion", **fields)


def test_a_failure_ends_a_stream_with_an_error(coordinator, worker):
    worker.script = [ACCEPT, say(content="Hi"), fail("INTERNAL", "It broke.")]
    assert "error" in complete(coordinator, worker.model, stream=True)[-1]


def test_a_silent_stream_gets_empty_chunks(tuned_coordinator):
    with ScriptedWorker(tuned_coordinator) as worker:
        gate = threading.Event()
        worker.script = [ACCEPT, gate.wait, say(content="Hi"), finish()]
        body = {"model": worker.model, "prompt": CUE, "stream": True}
        with tuned_coordinator.http.stream("POST", "/completion", json=body) as response:
            chunks = (json.loads(line[6:]) for line in response.iter_lines() if "data: {" in line)
            events = [next(chunks)]
            gate.set()
            events += chunks
    assert (events[0]["content"], events[0]["stop"], content_of(events)) == ("", False, "Hi")


def test_an_editor_fills_in_the_middle(coordinator, worker):
    body = {
        "input_prefix": "def f():\n",
        "prompt": "    return",
        "input_suffix": "",
        "input_extra": [{"filename": "a.py", "text": "A = 1", "time": [1, 2]}],
        "samplers": ["top_k", "top_p", "infill"],
        "n_indent": 4,
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 60_000,
        "response_fields": ["content", "timings/prompt_n", "tutti/warnings", "content/none", ""],
    }
    [result] = complete(coordinator, worker.model, "/infill", **body)
    assert "infill" in result.pop("tutti/warnings")[0]
    assert result == {"content": "Hi.", "timings/prompt_n": 6}
    gap = pb.Infill(files=[pb.InfillFile(name="a.py", text="A = 1")])
    assert worker.requests[0].raw == pb.RawPrompt(text="def f():\n    return", infill=gap)
    complete(coordinator, worker.model, "/infill", **body | {"input_extra": []})
    assert worker.requests[1].raw.HasField("infill")


def test_a_model_without_the_markers_cannot_infill(scripted):
    body = {"model": "think", "input_prefix": "a", "input_suffix": "b"}
    response = scripted().http.post("/infill", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "input_suffix")


@pytest.mark.parametrize(
    ("limit", "expected"),
    [({"n_indent": 2}, "a\n  b\n\t\tc\n "), ({"t_max_predict_ms": 1}, "a\n  b\n")],
)
def test_a_line_ends_the_completion(coordinator, worker, stream, limit, expected):
    def pause():
        def phases():
            listed = coordinator.http.get("/api/requests").json()["requests"]
            return [each["phase"] for each in listed if each["model"] == worker.model]

        wait_for(lambda: phases() == ["answering"], "the first piece to be read")
        time.sleep(0.1)

    pieces = [say(content="a\n "), pause, say(content=" b\n\t\tc\n d\n")]
    worker.script = [ACCEPT, *pieces]
    events = complete(coordinator, worker.model, stream=stream, **limit)
    assert (content_of(events), events[-1]["stop_type"]) == (expected, "limit")
    assert (events[-1]["tokens_predicted"], events[-1]["has_new_line"]) == (2, True)
    worker.wait_until_all_cancelled()
