"""A reply that llama.cpp began goes on unchanged on MLX, and the other way round."""

import pytest

from runner.generation.input_processor import InputProcessor
from runner.generation.model import LoadedModel
from tests.runner.generation.guided_cases import GUIDED_CASES
from tests.support.generation import Answer, allowed, case_request, resumed
from tests.support.models import CASES, ENGINES, FORMATS
from tutti_proto import generation_pb2 as pb

SETS = [(scripts, name) for scripts in (CASES, GUIDED_CASES) for name in FORMATS]


def first_answers(served, scripts, format_name):
    for case in scripts:
        if case["format"] == format_name and "expect" in case:
            request = case_request(case, scripts)
            request.loop_guard.min_tokens = 48  # the work here grows with the square of a reply
            yield case["id"], request, served("llamacpp", format_name, scripts).ask(request)


def outcome(answer):
    for one_workers in ("cached_tokens", "cache_sources", "draft_tokens", "accepted_draft_tokens"):
        answer.finish.ClearField(one_workers)
    return answer.reasoning, answer.content, list(answer.calls), answer.finish


def go_on(processor, request, first, count):
    """Resume, with the first reply's tokens in the place of the engine's samples."""
    _, state = processor.generation(resumed(request, first, count))
    while not state.next.done:
        token = first.tokens[len(state.tokens) - state.prompt_length]
        assert state.next.mask is None or token in allowed(state.next.mask)
        state.accept(token)
    return Answer().fold(state.take_updates())


@pytest.mark.parametrize(("scripts", "format_name"), SETS)
def test_at_every_token_with_each_engines_tokenizer_and_lexer(served, scripts, format_name):
    workers = [served(engine, format_name, scripts) for engine in ENGINES]
    processors = [InputProcessor(LoadedModel(worker.engine, worker.profile)) for worker in workers]
    for name, request, first in first_answers(served, scripts, format_name):
        for count in range(len(first.tokens) + 1):
            for processor in processors:
                second = go_on(processor, request, first, count)
                assert second.tokens == first.tokens[count:], (name, count)
                assert outcome(second) == outcome(first), (name, count)


@pytest.mark.parametrize("format_name", FORMATS)
def test_engines_take_turns_every_few_tokens(served, format_name):
    for name, request, first in first_answers(served, GUIDED_CASES, format_name):
        answer = first
        for turn in range(1, 4):
            count = len(answer.tokens) * turn // 4
            later = served(ENGINES[turn % 2], format_name, GUIDED_CASES).ask(
                resumed(request, answer, count)
            )
            later.tokens[:] = [*answer.tokens[:count], *later.tokens]
            answer = later
            assert answer.accepted == first.accepted
            assert answer.finish.completion_tokens == len(answer.tokens)
            # Off its script a model has only ties, so white space may differ between engines.
            for key in ("reasoning", "content_json", "tool_calls", "finish"):
                assert answer.seen[key] == first.seen[key], (name, count)


def test_a_seeded_reply_samples_the_same_tokens(served):
    worker = served("llamacpp", "think", GUIDED_CASES)
    no_stops = dict.fromkeys(worker.engine.tokenizer.control, -1e9)
    hot = pb.Sampling(temperature=200, frequency_penalty=1, logit_bias=no_stops)
    request = pb.Request(raw=pb.RawPrompt(text="x"), sampling=hot, max_tokens=24, top_logprobs=0)
    first = worker.ask(request)
    second = worker.ask(resumed(request, first, 10))
    assert len(set(first.tokens)) > 10
    assert second.tokens == first.tokens[10:]
    assert second.content == first.content
    assert len(second.logprobs) <= len(second.tokens)


def test_a_reply_too_long_for_this_worker_is_left_to_another(served):
    worker = served("llamacpp", "think", GUIDED_CASES)
    accepted = pb.Accepted(prompt=[1] * (worker.engine.context - 5), max_tokens=100)
    answer = worker.ask(pb.Request(resume=pb.Resume(accepted=accepted, generated=[1] * 10)))
    assert answer.failure.kind == pb.FAILURE_KIND_TOO_LONG
