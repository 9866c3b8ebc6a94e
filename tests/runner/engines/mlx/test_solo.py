"""Speculation and fast-forward change the number of passes, and nothing else."""

import pytest

from runner.engines.interface import Next, Sampling
from runner.engines.mlx import solo
from tests.support.engines import GREEDY, PlainJob, finish, mask_of, run
from tests.support.random_mlx import prompt_of

PASSAGE = prompt_of(40, 3)


@pytest.fixture(autouse=True)
def steady_costs(monkeypatch):
    monkeypatch.setattr(solo, "_LEARNING_RATE", 0)


def saying(reply, count, sampling=GREEDY):
    """A job that is asked about the passage. Masks hold it to `reply`, and then it is free."""

    def steer(job):
        return len(job.reply) < len(reply) and Next(mask=mask_of([reply[len(job.reply)]]))

    return PlainJob(PASSAGE, count, sampling, steer=steer, top_logprobs=1)


def test_guesses_save_passes_where_the_cache_can_take_them_back(rig):
    edited = [*PASSAGE[:14], 0, *PASSAGE[15:29], *PASSAGE[31:]]
    job = saying(edited, 52, Sampling(seed=3, frequency_penalty=0.3))
    engine = rig.engine(speculate=True)
    run(engine, job)
    if rig.model.new_state().can_undo:
        assert len(rig.model.passes) < 45
    else:
        assert set(rig.model.passes[1:]) == {(1, 1)}
    following = PlainJob([*job.tokens, 1], 3, top_logprobs=1)
    run(engine, following)
    assert following.cached_tokens >= len(job.tokens) - 1
    rig.oracle.check(job, following)


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
def test_a_speculative_run_gives_the_greedy_tokens_of_a_cold_one(rig_of, architecture):
    rig = rig_of(architecture)
    few = Sampling(temperature=0, logit_bias={1: 100, 2: 100})  # repeats often, but not always
    cold, guessed = (PlainJob(prompt_of(20), 80, few, top_logprobs=1) for _ in range(2))
    run(rig.engine(), cold)
    assert set(rig.model.passes[1:]) == {(1, 1)}
    run(rig.engine(speculate=True), guessed)
    assert any(tokens > 1 for _, tokens in rig.model.passes[1:])
    assert guessed.reply == cold.reply
    rig.oracle.check(guessed)


def test_a_job_goes_back_to_the_batch_when_guesses_stop_paying(llama):
    job = saying(PASSAGE[:12] + list(range(60)), 72)
    engine = llama.engine(speculate=True)
    engine.add(job)
    inside = []
    while len(job.reply) < 60:
        engine.step()
        inside.append(bool(engine._batch._rows))
    assert (inside[2], inside[-1]) == (True, True)
    assert False in inside[2:]


def test_a_second_job_ends_speculation_and_its_leaving_resumes_it(rig_of):
    rig = rig_of("gpt_oss")
    engine, job, guest = (
        rig.engine(speculate=True),
        saying(PASSAGE, 45),
        PlainJob([5, 6], 3, top_logprobs=1),
    )
    engine.add(job)
    while len(job.reply) < 12:
        engine.step()
    run(engine, guest)
    rig.model.passes.clear()
    finish(engine, job)
    assert any(tokens > 4 for _, tokens in rig.model.passes)
    rig.oracle.check(job, guest)


def test_a_lone_job_takes_its_forced_tokens_in_one_pass(rig):
    key = Next(tuple(range(1, 10)))
    job = PlainJob(prompt_of(5), 41, steer=lambda j: j.reply and key, top_logprobs=1)
    run(rig.engine(), job)
    assert rig.model.passes == [(1, 4), (1, 1)] + [(1, 10)] * 4
    rig.oracle.check(job)


def test_dear_guesses_raise_the_bar(llama, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(llama.model, "token_seconds", 0.01)
    cheap, dear = solo.Solo(llama.model, True), solo.Solo(llama.model, True)
    for _ in range(30):
        cheap._learn(5, 0.0104)
        dear._learn(5, 0.05)
    assert (cheap._overhead, dear._overhead) == pytest.approx((15, 0.25), abs=0.05)
