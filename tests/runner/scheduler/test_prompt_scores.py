"""A prompt's log probabilities are those of a run with no cache, whatever runs beside it."""

import numpy as np
import pytest

from runner.engines.interface import Next
from tests.support import random_mlx
from tests.support.engines import ROUNDING, checked_request, finish, on, run, text


def scoring(prompt, count=0, **options):
    return checked_request(prompt, count, scores_prompt=True, **options)


def check_scores(rig, request, skipped=0):
    prompt = request.tokens[: request.prompt_length]
    rows = rig.logprobs(prompt)[skipped:-1]
    assert request.error is None
    chosen = [scores.chosen for scores in request.prompt_logprobs]
    best = [scores.top[0][1] for scores in request.prompt_logprobs]
    expected = rows[np.arange(len(rows)), prompt[skipped + 1 :]]
    np.testing.assert_allclose(chosen, expected, atol=ROUNDING, rtol=0)
    np.testing.assert_allclose(best, rows.max(axis=1), atol=ROUNDING, rtol=0)


def test_every_token_is_scored_even_if_it_is_cached(rig):
    scheduler, prompt = rig.scheduler(), text(1, 130)
    run(scheduler, checked_request(prompt, 1))
    requests = [scoring(prompt), scoring(prompt, 4, checkpoints=[9]), scoring(prompt[:2], 1)]
    run(scheduler, *requests)
    for request in requests:
        check_scores(rig, request)
    assert [(r.cached_tokens, len(r.reply)) for r in requests] == [(0, 0), (0, 4), (0, 1)]
    assert max(sum(chunk.outputs for chunk in plan.chunks) for plan in scheduler.plans) <= 64
    rig.check(*requests[1:])


@on("llama", "mamba")
def test_scoring_can_begin_in_the_middle_and_precede_forced_tokens(rig):
    request = scoring(text(1, 150), 5, guide=lambda r: Next(() if r.reply else (7, 8)))
    request.unscored -= 100
    run(rig.scheduler(batch_size=40), request)
    check_scores(rig, request, skipped=100)
    rig.check(request)


@on("llama")
def test_a_stream_gets_a_token_in_each_step_of_scoring(rig):
    scheduler = rig.scheduler(speculate=False)
    scheduler.add(stream := checked_request(text(2, 5), 40, guided=True))
    while not stream.reply:
        scheduler.step()
    steps = len(run(scheduler, scoring(text(1, 200)), scoring(text(3, 200))))
    assert len(stream.reply) == 1 + steps
    finish(scheduler, stream)
    rig.check(stream)


@on("llama")
def test_preemption_scores_no_token_twice(rig):
    scheduler, prompt = rig.tight(), text(1, 110 if rig.long < 100 else 200)
    requests = [scoring(prompt, 60) for _ in range(4)]
    run(scheduler, *requests)
    for request in requests:
        check_scores(rig, request)
    rig.check(*requests)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_fails_only_its_own_prompt(mlx_rig):
    poisoned, sound = scoring([1, 2, random_mlx.POISON, 3, 4]), scoring([1, 2, 3])
    run(mlx_rig(poisoned=True).scheduler(), poisoned, sound)
    assert isinstance(poisoned.error, FloatingPointError)
    assert (sound.error, len(sound.prompt_logprobs)) == (None, 2)
