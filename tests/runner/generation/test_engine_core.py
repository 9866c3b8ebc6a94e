import threading
from dataclasses import replace

import numpy as np
import pytest

from runner.generation.grammar.matcher import GrammarError, Matcher
from runner.generation.input_processor import InputProcessor
from runner.generation.model import LoadedModel
from runner.prompts import Renderer
from tests.support.generation import Answer, Served, chat, closed, hub_model
from tests.support.models import MINILM, scripted_model
from tests.support.processes import wait_for
from tutti_proto import generation_pb2 as pb

SCRIPTS = [{"id": "endless", "format": "think", "say": "<think>\nOn", "forever": " and on"}]
ANSWER = "Unscripted answer."
CONTEXT = 30_000


@pytest.fixture(scope="module")
def worker():
    model = scripted_model("think", "llamacpp", SCRIPTS)
    with Served("llamacpp", model, slots=2, context=CONTEXT, speculate=False) as started:
        yield started


@pytest.fixture
def idle(worker):
    def is_idle():
        load = worker.core.load()
        return not (load.running or load.waiting)

    return lambda: wait_for(is_idle)


def endless(request_id=0):
    return chat("endless", id=request_id, max_tokens=None, loop_guard=pb.LoopGuard(disabled=True))


def test_accepted_has_all_that_a_resume_needs(worker):
    answer = worker.ask(chat("Hi", max_tokens=10**9, sampling=pb.Sampling(top_k=1)))
    accepted = answer.accepted
    assert accepted.max_tokens == CONTEXT - len(accepted.prompt)
    assert len(accepted.sampling.ListFields()) == 9
    assert (accepted.sampling.top_k, accepted.opening) == (1, "turn")
    assert answer.finish.completion_tokens == len(answer.tokens)
    assert worker.ask(chat("Hi")).finish.cached_tokens == len(accepted.prompt) - 1


def test_the_profile_gives_defaults_and_the_request_overrides_them(worker):
    sampling = {"temperature": 0.6, "top_k": 20}
    profile = replace(worker.profile, sampling=sampling, thinking_budget=7)
    inputs = InputProcessor(LoadedModel(worker.engine, profile))
    accepted, _ = inputs.generation(chat("Hi", temperature=0))
    assert (accepted.sampling.temperature, accepted.sampling.top_k) == (0, 20)
    assert accepted.thinking_budget == 7
    assert inputs.generation(chat("Hi", thinking_budget=0))[0].thinking_budget == 0


def test_a_rendered_prompt_can_be_sent_raw(worker):
    rendered = worker.ask(chat("Hi", task=pb.TASK_RENDER)).rendered
    for raw in (pb.RawPrompt(text=rendered.text), pb.RawPrompt(tokens=rendered.tokens)):
        answer = worker.ask(pb.Request(raw=raw, sampling=pb.Sampling(temperature=0)))
        assert answer.accepted.prompt == rendered.tokens
        assert answer.content == f"<think>\nUnscripted thought.\n</think>\n\n{ANSWER}"


@pytest.mark.parametrize(
    ("request_", "field", "words"),
    [
        (pb.Request(raw=pb.RawPrompt()), "prompt", "empty"),
        (pb.Request(raw=pb.RawPrompt(tokens=[10**6])), "prompt", "1000000"),
        (chat("Hi", sampling=pb.Sampling(logit_bias={10**6: 1})), "logit_bias", "1000000"),
        (chat("Hi", schema={"not": {"type": "null"}}), "response_format", "`not`"),
        (chat("Hi", tool_choice=pb.TOOL_CHOICE_REQUIRED), "tool_choice", "not in tools"),
        (pb.Request(task=pb.TASK_EMBED), "model", "no embeddings"),
    ],
)
def test_a_refusal_comes_in_the_place_of_accepted(worker, request_, field, words):
    answer = worker.ask(request_)
    assert not answer.HasField("accepted")
    assert (answer.failure.kind, answer.failure.field) == (pb.FAILURE_KIND_INVALID, field)
    assert words in answer.failure.message


def test_a_long_prompt_is_refused_in_the_words_that_agents_know(worker):
    failure = worker.ask(pb.Request(raw=pb.RawPrompt(tokens=[1] * (CONTEXT + 5)))).failure
    assert failure.kind == pb.FAILURE_KIND_TOO_LONG
    assert failure.message == f"prompt is too long: {CONTEXT + 5} tokens > {CONTEXT} maximum"


def test_a_full_worker_is_busy_until_requests_are_cancelled(worker, idle):
    core, unread = worker.core, Answer()
    for request_id in range(6):
        core.submit(endless(request_id), unread)
    assert worker.ask(chat("Hi")).end == "busy"
    assert worker.ask(chat("Hi", task=pb.TASK_RENDER)).end == "rendered"
    wait_for(lambda: core.load().decode_speed and core.load().running == 2)
    load = core.load()
    assert (load.waiting, load.prefill_speed > 0, load.steps > 0) == (4, True, True)

    core.cancel(unread, 5)
    waiting = worker.submit(chat("Hi")).until(lambda answer: answer.HasField("accepted"))
    core.cancel_all(unread)
    assert waiting.whole().content == ANSWER
    idle()


def test_a_draining_worker_takes_nothing_new(worker, monkeypatch):
    monkeypatch.setattr(worker.core, "draining", True)
    assert worker.ask(chat("Hi")).end == "busy"
    assert worker.core.load().draining


def test_fast_steps_share_a_message(worker, monkeypatch):
    monkeypatch.setattr(worker.core, "_flush_interval", 3600)
    answer = worker.ask(chat("endless", max_tokens=300))
    assert len(answer.tokens) == 300
    assert answer.messages <= 4  # accepted, the first token, the first text, and the end


def test_a_slow_prompt_holds_up_no_one(worker, monkeypatch):
    release, render = threading.Event(), Renderer.render

    def slow(renderer, request, *more):
        assert request.id == 0 or release.wait(60)
        return render(renderer, request, *more)

    monkeypatch.setattr(Renderer, "render", slow)
    stuck = worker.submit(chat("Hi", id=1))
    assert worker.ask(chat("Hi")).content == ANSWER
    release.set()
    assert stuck.whole().content == ANSWER


@pytest.mark.parametrize("error", [GrammarError("too complex"), ZeroDivisionError()])
def test_a_failing_mask_harms_no_neighbour(served, engine_name, monkeypatch, error):
    def fail(_):
        raise error

    worker = served(engine_name, "think", SCRIPTS)
    alone = worker.ask(chat("endless", max_tokens=60))
    monkeypatch.setattr(Matcher, "consume", lambda matcher, token: fail(token))
    neighbour = worker.submit(chat("endless", max_tokens=60))
    failed = worker.ask(chat("Hi", schema=closed()))
    assert failed.HasField("accepted")
    assert (str(error) or "ZeroDivisionError") in failed.failure.message
    assert neighbour.whole().tokens == alone.tokens


def test_embeddings():
    def embed(*texts, truncate=False):
        inputs = [pb.RawPrompt(text=text) for text in texts]
        task = pb.Embed(inputs=inputs, truncate=truncate)
        return worker.ask(pb.Request(task=pb.TASK_EMBED, embed=task))

    with Served("llamacpp", hub_model(MINILM, "llamacpp"), context=64) as worker:
        vectors = embed("a cat", "a kitten", "tax law").embeddings.vectors
        cat, kitten, law = (np.frombuffer(vector, "<f4") for vector in vectors)
        assert cat @ cat == pytest.approx(1)
        assert cat @ kitten > cat @ law + 0.3
        assert embed("word " * 100).failure.kind == pb.FAILURE_KIND_TOO_LONG
        assert embed("word " * 100, truncate=True).embeddings.prompt_tokens == 64
        assert "embedding model" in worker.ask(chat("Hi")).failure.message


def test_a_request_is_told_while_it_waits_for_a_slot(worker, idle):
    running = [worker.submit(endless()).until(lambda answer: answer.tokens) for _ in "ab"]
    last = worker.submit(chat("Hi")).until(lambda answer: answer.waiting)
    assert (worker.core.load().running, worker.core.load().waiting) == (2, 1)
    worker.core.cancel_all(running[0])
    assert (last.whole().content, last.waiting) == (ANSWER, False)
    worker.core.cancel_all(running[1])
    idle()
