import pytest

from runner.engines.interface import Logprobs
from tests.runner.generation.guided_cases import GUIDED_CASES
from tests.support.generation import Answer, case_request, chat, fake_model, play, start
from tutti_proto import generation_pb2 as pb


def pieces(answer):
    return b"".join(entry.piece for entry in answer.logprobs).decode()


@pytest.mark.parametrize("case", GUIDED_CASES, ids=lambda case: case["id"])
def test_they_cover_the_content_and_change_nothing(served, case):
    worker = served("llamacpp", case["format"], GUIDED_CASES)
    request = case_request(case, GUIDED_CASES)
    request.sampling.temperature = 0.05  # so that the seed breaks ties, and not rounding
    plain = worker.ask(request)
    request.top_logprobs = 0
    answer = worker.ask(request)
    assert answer.tokens == plain.tokens
    assert "".join(pieces(answer).split()) == "".join(answer.content.split())


def test_alternatives_come_best_first(served, engine_name):
    answer = served(engine_name, "think", GUIDED_CASES).ask(chat("Hi", top_logprobs=3))
    assert pieces(answer) == answer.content == "Unscripted answer."
    for entry in answer.logprobs:
        scores = [alternative.logprob for alternative in entry.top]
        assert scores == sorted(scores, reverse=True)
        assert (len(scores), scores[0], entry.top[0].piece) == (3, entry.logprob, entry.piece)


def test_content_is_not_mistaken_for_the_header_before_it():
    model = fake_model("harmony", "harmony")
    assert pieces(play(model, "<|channel|>final<|message|>a€", top_logprobs=0)) == "a€"


@pytest.mark.parametrize("text", ["one EN two ENx", "<think>Hm.</think> é€ EN\n\n ENE"])
def test_a_move_at_any_token_loses_none(text):
    model, fields = fake_model("think", "hermes"), {"stop": ["END"], "top_logprobs": 0}
    whole = play(model, text, **fields)
    for count in range(len(whole.tokens)):
        state = start(model, **fields)
        for token in whole.tokens[:count]:
            state.accept(token, Logprobs(0.0, ()))
        first = Answer().fold(state.take_updates())
        state = start(model, resume=pb.Resume(generated=first.tokens), **fields)
        for token in whole.tokens[len(first.tokens) :]:
            state.accept(token, Logprobs(0.0, ()))
        second = Answer().fold(state.take_updates())
        assert [*first.logprobs, *second.logprobs] == whole.logprobs
        assert [*first.tokens, *second.tokens] == whole.tokens
