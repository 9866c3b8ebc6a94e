"""Fill in the middle, on a scripted model with Qwen's markers."""

from dataclasses import replace

import pytest

from runner.engines.tokenizer import Span
from tests.scripted import build
from tests.support.generation import Served, resumed
from tests.support.models import ENGINES, scripted_model
from tutti_proto import generation_pb2 as pb
from tutti_proto.cluster_pb2 import WorkerHello

MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")
SCRIPTS = [{"id": "gap", "format": "code", "after": MARKERS[2], "say": "a + b<|file_sep|>next.py"}]
HEAD, CONTEXT = "<|repo_name|>myproject\n", 1024


@pytest.fixture(scope="module", params=ENGINES)
def worker(request):
    think = build.FORMATS["think"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(build.FORMATS, "code", replace(think, control=think.control + MARKERS))
        path = scripted_model("code", request.param, SCRIPTS)
    with Served(request.param, path, context=CONTEXT) as started:
        yield started


def infill(prefix, suffix, *files, **fields):
    others = [pb.InfillFile(name=name, text=text) for name, text in files]
    raw = pb.RawPrompt(text=prefix, infill=pb.Infill(suffix=suffix, files=others))
    return pb.Request(raw=raw, sampling=pb.Sampling(temperature=0), **fields)


def rendered(worker, *parts, **fields):
    return worker.ask(infill(*parts, task=pb.TASK_RENDER, **fields)).rendered


def test_the_reply_ends_where_the_model_leaves_the_gap_also_after_a_move(worker):
    request = infill("return ", "\n")
    answer = worker.ask(request)
    assert (answer.content, answer.seen["finish"]) == ("a + b", "stop")
    assert not answer.accepted.truncated
    assert worker.ask(resumed(request, answer, 1)).seen == answer.seen
    worker.core.describe(hello := WorkerHello())
    assert hello.model.infills


def test_the_layout_is_llama_servers(worker):
    assert rendered(worker, "P", "S", ("a.py", "A\n"), ("", "B\n")).text == (
        f"{HEAD}<|file_sep|>a.py\nA\n<|file_sep|>tmp\nB\n<|file_sep|>filename\n"
        "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>"
    )


def test_markers_in_the_code_are_text(worker):
    text = "".join(MARKERS)
    tokens = list(rendered(worker, text, text, (text, text)).tokens)
    ids = [worker.engine.tokenizer.markers[marker] for marker in MARKERS]
    assert [tokens.count(token) for token in ids] == [1, 1, 1, 1, 2]


def test_what_is_far_from_the_gap_is_cut_first(worker):
    prompt = rendered(worker, "1" * 10**6 + "2", "3" + "4" * 10**6, ("a", "5"), max_tokens=24)
    assert len(prompt.tokens) == CONTEXT - 24
    assert "12<|fim_suffix|>34" in prompt.text and "5" not in prompt.text
    assert prompt.text.count("1") / prompt.text.count("4") == pytest.approx(3, abs=0.05)

    files = [("old", "5" * 900), ("big", "6" * 900 + "7"), ("new", "8")]
    start = rendered(worker, "1", "", *files).text.partition(MARKERS[0])[0]
    assert start.startswith(f"{HEAD}<|file_sep|>big\n66") and "67<|file_sep|>new\n8" in start
    assert rendered(worker, "11", "", *files).text.startswith(start)
    assert len(worker.engine.tokenizer.encode([Span(start)])) < CONTEXT * 0.75


def test_a_cut_is_reported(worker):
    assert worker.ask(infill("1" * 2000, "", max_tokens=1000)).accepted.truncated


def test_a_model_without_the_markers_says_so(served):
    failure = served("llamacpp", "think").ask(infill("a", "b")).failure
    assert (failure.kind, failure.field) == (pb.FAILURE_KIND_INVALID, "suffix")
    assert "cannot fill in the middle" in failure.message
