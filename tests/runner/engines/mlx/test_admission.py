"""Cached and preempted runs say what a cold run says."""

import gc

import mlx.core as mx
import pytest

from runner.engines.interface import Sampling
from tests.support.engines import PlainJob, finish, run
from tests.support.random_mlx import WINDOW, prompt_of

SYSTEM = prompt_of(5 * WINDOW)


def ask(prompt, count=6, **options):
    return PlainJob(prompt, count, top_logprobs=1, **options)


def test_an_exact_hit_computes_only_the_last_token(rig):
    engine, cold, warm = rig.engine(), ask(SYSTEM, 12), ask(SYSTEM, 12)
    run(engine, cold)
    reports = run(engine, warm)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, len(SYSTEM) - 1)
    assert sum(report.prefilled for report in reports) == 0
    assert warm.reply == cold.reply
    rig.oracle.check(warm)


def test_a_turn_that_keeps_the_reply_reuses_it(rig):
    engine, first = rig.engine(), ask(SYSTEM, 12)
    run(engine, first)
    second = ask(first.tokens + prompt_of(5, 1))
    run(engine, second)
    assert second.cached_tokens == len(first.tokens) - 1
    rig.oracle.check(second)


def test_turns_that_drop_the_reasoning_reuse_up_to_their_checkpoints(rig):
    engine, history, reusable = rig.engine(), SYSTEM, 0
    for turn in range(3):
        job = ask([*history, 1, 2, 3], WINDOW + 2, checkpoints=[len(history)])
        run(engine, job)
        assert job.cached_tokens == reusable
        rig.oracle.check(job)
        reusable, history = len(history), [*history, 4, *prompt_of(10, turn)]


def test_a_fork_without_a_checkpoint_gets_one_for_the_next_prompt(rig):
    engine = rig.engine()
    jobs = [ask([*SYSTEM, n, *prompt_of(12, n)], 3) for n in range(3)]
    for job in jobs:
        run(engine, job)
    second = 0 if rig.model.new_state().forgets else len(SYSTEM)
    assert [job.cached_tokens for job in jobs] == [0, second, len(SYSTEM)]
    rig.oracle.check(*jobs)


def test_concurrent_jobs_compute_a_shared_prefix_once(rig, chunk):
    chunk(16)
    jobs = [ask([*SYSTEM, n, *prompt_of(3 + n, n)]) for n in range(4)]
    reports = run(rig.engine(), *jobs)
    assert [job.cached_tokens for job in jobs] == [0] + [len(SYSTEM)] * 3
    assert sum(report.prefilled for report in reports) == len(SYSTEM) + 3 + 4 + 5 + 6
    rig.oracle.check(*jobs)


def test_a_job_branches_from_one_that_is_decoding(rig):
    engine, running = rig.engine(), ask([*SYSTEM, 1, 2], 20, checkpoints=[len(SYSTEM)])
    engine.add(running)
    while len(running.reply) < WINDOW + 2:
        engine.step()
    late = ask([*SYSTEM, 3, 4])
    engine.add(late)
    finish(engine, running, late)
    assert late.cached_tokens == len(SYSTEM)
    rig.oracle.check(running, late)


def test_a_dropped_prompt_keeps_what_was_read(rig, chunk):
    chunk(16)
    engine, dropped, retry = rig.engine(), ask(SYSTEM), ask(SYSTEM)
    engine.add(dropped)
    engine.step()
    engine.drop(dropped)
    assert engine.prefill_backlog == 0
    run(engine, retry)
    assert (dropped.reply, retry.cached_tokens) == ([], 16)
    rig.oracle.check(retry)


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "qwen3_5"])
@pytest.mark.parametrize("evicted", [False, True])
def test_a_full_cache_preempts_and_resumes(rig_of, monkeypatch, architecture, evicted):
    if evicted:
        monkeypatch.setattr("runner.engines.mlx.prefixes._MAX_ENTRIES", 0)
    monkeypatch.setattr("runner.engines.mlx.admission._HEADROOM", 4)
    rig = rig_of(architecture)
    engine = rig.engine(cache_bytes=2 * rig.model.footprint.at(24), context=256)
    seeded = Sampling(seed=7, repetition_penalty=1.3, frequency_penalty=0.2)
    jobs = [ask(prompt_of(10, 1), 30), ask(prompt_of(12, 2), 30, sampling=seeded)]
    reports = run(engine, *jobs)
    assert reports[0].decoded == 2
    assert len(reports) > 40, "both ran to the end together"
    assert (sum(report.prefilled for report in reports[1:]) > 20) == evicted
    assert jobs[1].cached_tokens == 0
    rig.oracle.check(*jobs)


def test_checkpoints_go_before_any_job_is_preempted(rig_of):
    rig = rig_of("mamba")
    engine = rig.engine(cache_bytes=3 * rig.model.footprint.fixed)
    jobs = [ask(prompt_of(12, n), checkpoints=[3, 6, 9]) for n in range(2)]
    reports = run(engine, *jobs)
    assert sum(report.prefilled for report in reports) == 2 * 11
    assert {report.decoded for report in reports} == {0, 2}
    rig.oracle.check(*jobs)


def test_many_checkpoints_thin_out_in_the_middle(rig_of):
    rig = rig_of("gpt_oss")
    engine = rig.engine()
    run(engine, ask(SYSTEM, 1, checkpoints=range(2, 40, 3)))
    forks = [ask([*SYSTEM[:length], 95], 1) for length in (15, 38)]
    run(engine, *forks)
    assert [job.cached_tokens for job in forks] == [5, 38]
    rig.oracle.check(*forks)


def test_jobs_that_only_fit_alone_take_turns(rig):
    engine = rig.engine(cache_bytes=rig.model.footprint.at(64), context=64)
    jobs = [ask(prompt_of(58, n)) for n in range(3)]
    assert max(report.decoded for report in run(engine, *jobs)) == 1
    rig.oracle.check(*jobs)


def test_the_least_recently_used_prefix_goes_first(llama):
    engine = llama.engine(cache_bytes=llama.model.footprint.at(1100), context=400)
    kept = [0, *prompt_of(250)]
    run(engine, ask(kept, 1))
    for n in range(1, 7):
        again = ask([*kept[:200], n], 1)
        run(engine, ask([n, *prompt_of(250)], 1))
        run(engine, again)
        assert again.cached_tokens >= 200
    oldest = ask([1, *prompt_of(250)], 1)
    run(engine, oldest)
    assert oldest.cached_tokens == 0


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "qwen3_5"])
def test_memory_stays_under_the_bound(rig_of, architecture):
    rig = rig_of(architecture)
    bound = 3 * rig.model.footprint.at(500)
    engine = rig.engine(cache_bytes=bound, context=500)
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    for n in range(5):
        run(engine, *(ask(prompt_of(400, 2 * n + m), 2, checkpoints=[30, 60]) for m in range(2)))
    gc.collect()
    mx.synchronize()
    assert bound / 3 < mx.get_active_memory() - before < bound * 1.05
