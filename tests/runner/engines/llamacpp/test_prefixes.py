import weakref

import numpy as np
import pytest

from runner.engines.llamacpp.context import Context, Run
from runner.engines.llamacpp.prefixes import common_length
from tests.support.engines import ROUNDING, checked_job, run, text
from tests.support.random_gguf import WINDOW

# Longer than all of a sliding window's cells, so that the first of them have been recycled.
SYSTEM = text(1, 1800)
RECYCLED = 1400  # the same, for an engine with at most two slots


def prefilled(reports):
    return sum(report.prefilled for report in reports)


def test_a_rewind_past_the_window_is_silently_wrong_without_a_checkpoint(cold):
    """The fault that the other tests guard against can be seen with this model."""
    model = cold("gpt-oss")
    expected = model.logprobs(SYSTEM, 300)[0]
    model.context.truncate(0, 300)
    assert model.context.evaluate([Run(0, 300, SYSTEM[300:301], 1)])
    logits = model.context.logits(1)[0]
    assert abs(logits - np.logaddexp.reduce(logits) - expected).max() > 10 * ROUNDING


def test_the_next_turn_goes_on_from_the_reply(architecture, load, cold):
    engine = load(architecture)
    run(engine, first := checked_job(SYSTEM, 20))
    reports = run(engine, second := checked_job(first.tokens + text(2, 10), 20))
    assert (first.cached_tokens, second.cached_tokens) == (0, len(first.tokens) - 1)
    assert prefilled(reports) == 11
    cold(architecture).check(first, second)


def test_turns_that_drop_long_reasoning_reuse_the_prompt_before_it(architecture, load, cold):
    engine = load(architecture, slots=2)
    prompt, reusable = SYSTEM[:100], 0
    for turn in range(3):
        job = checked_job([*prompt, 7, 8], RECYCLED if turn == 0 else 9, checkpoints=[len(prompt)])
        run(engine, job)
        assert job.cached_tokens == reusable
        cold(architecture).check(job)
        prompt, reusable = prompt + text(10 + turn, 3 * WINDOW), len(prompt)


def test_a_repeated_prompt_gives_the_same_tokens_from_one_more(architecture, load):
    engine = load(architecture)
    run(engine, first := checked_job(SYSTEM, 2 * WINDOW))
    reports = run(engine, second := checked_job(SYSTEM, 2 * WINDOW))
    assert (prefilled(reports), second.reply) == (1, first.reply)


def test_requests_that_arrive_together_compute_their_system_prompt_once(architecture, load, cold):
    jobs = [checked_job(SYSTEM + text(seed, 20), 10) for seed in range(8)]
    reports = run(load(architecture), *jobs)
    assert prefilled(reports) == len(SYSTEM) + 8 * 20
    assert [job.cached_tokens for job in jobs] == [0] + [len(SYSTEM)] * 7
    assert max(report.decoded for report in reports) == 8
    cold(architecture).check(*jobs[:3])


def test_a_place_where_one_prompt_branched_off_serves_the_next(architecture, load, cold):
    engine = load(architecture, slots=1)
    jobs = [checked_job(SYSTEM[:400] + text(seed, RECYCLED), 5) for seed in range(3)]
    for job in jobs:
        run(engine, job)
    assert jobs[2].cached_tokens == 400
    cold(architecture).check(*jobs)


def test_a_cancelled_prompt_keeps_what_was_computed(architecture, load, cold):
    engine = load(architecture)
    engine.add(cancelled := checked_job(SYSTEM, 5))
    computed = engine.step().prefilled
    engine.drop(cancelled)
    run(engine, again := checked_job(SYSTEM, 5))
    assert 0 < again.cached_tokens == computed < len(SYSTEM)
    cold(architecture).check(again)


def test_the_least_recently_used_prefix_loses_its_tail_first(load, cold):
    engine = load("llama", cache_bytes=1024 * 256)
    old, recent = text(1, 400), text(2, 400)
    for prompt in (old, recent, text(3, 300)):
        run(engine, checked_job(prompt, 1))
    jobs = [checked_job(recent, 1), checked_job(old, 1)]
    for job in jobs:
        run(engine, job)
    assert jobs[0].cached_tokens == 399
    assert 200 < jobs[1].cached_tokens < 399
    cold("llama").check(*jobs)


@pytest.mark.parametrize("architecture", ["gpt-oss", "mamba", "qwen35"])
def test_checkpoints_stay_under_the_memory_bound(architecture, load, cold, monkeypatch):
    alive, save = weakref.WeakValueDictionary(), Context.save

    def tracked(context, sequence):
        state = save(context, sequence)
        alive[id(state)] = state
        return state

    monkeypatch.setattr(Context, "save", tracked)
    engine, bound = load(architecture, cache_bytes=300_000), 300_000 // 4
    for seed in range(12):
        run(engine, job := checked_job(text(seed, 120), 3, checkpoints=[40, 80, 119]))
        assert 0 < sum(state.nbytes for state in alive.values()) <= bound
    cold(architecture).check(job)


@pytest.mark.parametrize("length", [0, 1, 31, 32, 33, 1023, 1024, 1025, 1800])
def test_common_length(length):
    assert common_length(SYSTEM, [*SYSTEM[:length], 256, *SYSTEM[length + 1 :]]) == length
    assert common_length(SYSTEM[:length], SYSTEM) == length
