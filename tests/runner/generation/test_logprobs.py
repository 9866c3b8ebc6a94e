import pytest

from tests.runner.generation.guided_cases import GUIDED_CASES
from tests.support.generation import case_request, chat, fake_model, play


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
