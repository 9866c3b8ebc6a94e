import io

import mlx.core as mx
import pytest

from runner.engines.interface import Next, Sampling
from runner.engines.mlx.state import arrays_of
from tests.support.engines import PlainJob, finish, mask_of, run
from tests.support.random_mlx import POISON, VOCABULARY, prompt_of


def job_of(length, count=12, *args, **options):
    return PlainJob(prompt_of(length, length), count, *args, top_logprobs=1, **options)


def steering(job):
    """Odd tokens only, with a forced run after every fifth."""
    forced = (7, 8, 9) if len(job.reply) % 5 == 0 else ()
    return Next(forced, mask_of(range(1, POISON, 2)))


def test_jobs_join_and_leave_in_mid_flight(rig):
    engine = rig.engine()
    jobs = [job_of(20, 30), job_of(1, 14), job_of(3, 4), job_of(33, 12), job_of(2, 1)]
    for job in jobs:
        engine.add(job)
        engine.step()
        engine.step()
    engine.drop(jobs[3])
    kept = len(jobs[3].reply)
    finish(engine, *jobs[:3])
    assert 0 < len(jobs[3].reply) == kept < 12
    rig.oracle.check(*jobs)


def test_seeded_and_steered_jobs_share_every_pass(llama):
    odd = Next(mask=mask_of(range(1, POISON, 2)))
    jobs = [
        job_of(5),
        job_of(6, 12, Sampling(seed=1)),
        job_of(7, 12, Sampling(seed=2)),
        job_of(8, 12, Sampling(seed=1, top_p=0.8, repetition_penalty=1.5, frequency_penalty=1)),
        job_of(9, 12, Sampling(seed=3, logit_bias={4: 5.0}), steer=lambda _: odd),
    ]
    reports = run(llama.engine(), *jobs)
    assert llama.model.passes == [(5, 8)] + [(5, 1)] * 12
    assert reports[0] == (4 + 5 + 6 + 7 + 8, 5)
    llama.oracle.check(*jobs)


@pytest.mark.parametrize("steers", [False, True])
def test_only_a_job_that_steers_holds_up_the_next_pass(llama, monkeypatch, steers):
    launched, seen = [], []
    launch = mx.async_eval

    def note_launch(*arrays):
        launched.append(len(llama.model.passes))
        launch(*arrays)

    monkeypatch.setattr(mx, "async_eval", note_launch)
    job = job_of(5, 10, steer=lambda _: seen.append(launched[-1:]), steers=steers)
    run(llama.engine(), job, job_of(6, 10))
    # Pass 1 reads the prompts, so the fifth token comes from pass 6.
    assert seen[5] == [6 if steers else 7]


def test_masks_and_forced_tokens_beside_a_free_job(rig):
    jobs = [job_of(10, 24, Sampling(seed=5, presence_penalty=1), steer=steering), job_of(4, 24)]
    run(rig.engine(), *jobs)
    assert jobs[0].reply[:3] == [7, 8, 9]
    rig.oracle.check(*jobs)


@pytest.mark.parametrize(
    "answer",
    [Next((1, 2, 3)), Next(tuple(range(50))), Next(mask=mask_of([5])), Next((1,), mask_of([5]))],
    ids=["forced", "long", "mask", "both"],
)
@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_5"])
def test_a_job_may_steer_though_it_said_not(rig_of, architecture, answer):
    rig, sampling = rig_of(architecture), Sampling(seed=1, frequency_penalty=0.5)
    late = job_of(9, 60, sampling, steer=lambda j: len(j.reply) == 4 and answer, steers=False)
    other = job_of(3, 15)
    run(rig.engine(), late, other)
    rig.oracle.check(late, other)


def test_nothing_follows_a_stop_token(llama):
    free = job_of(5)
    run(llama.engine(), free)
    stopped = job_of(5, stops={free.reply[4]})
    run(llama.engine(), stopped, job_of(6))
    assert stopped.error is None
    assert stopped.reply == free.reply[: free.reply.index(free.reply[4]) + 1]


def _raise():
    raise RuntimeError("the grammar broke")


FAULTS = {
    "empty mask": lambda: Next(mask=mask_of([])),
    "mask past the vocabulary": lambda: Next(mask=mask_of([VOCABULARY + 40])),
    "malformed mask": lambda: Next(mask="none"),
    "unknown forced token": lambda: Next((VOCABULARY,)),
    "NaN logits": lambda: Next((POISON,)),
    "raising": _raise,
}


@pytest.mark.parametrize("steers", [True, False])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_job_costs_its_neighbours_nothing(rig_of, fault, steers):
    rig = rig_of("gpt_oss", poisoned=True)
    safe = Sampling(seed=1, logit_bias={POISON: -100})
    bad = job_of(6, 12, safe, steer=lambda j: len(j.reply) == 3 and FAULTS[fault](), steers=steers)
    good = [job_of(5, 12, safe), job_of(9, 12, safe)]
    engine = rig.engine()
    run(engine, good[0], bad, good[1])
    assert bad.error is not None
    retry = job_of(6, 6, safe)
    run(engine, retry)
    rig.oracle.check(*good, retry)


def test_a_prompt_that_gives_nan_fails_alone_and_is_not_reused(rig_of):
    rig, safe = rig_of("llama", poisoned=True), Sampling(temperature=0, logit_bias={POISON: -100})
    bad, good = PlainJob([*prompt_of(20, 20), POISON, 1], 4), job_of(21, 4, safe)
    engine, later = rig.engine(), job_of(20, 4, safe)
    run(engine, bad, good)
    run(engine, later)
    assert "NaN" in str(bad.error)
    rig.oracle.check(good, later)


@pytest.mark.parametrize("prompt", [[], [-1], [3, VOCABULARY]])
def test_a_prompt_of_unknown_tokens_is_refused(llama, prompt):
    job = PlainJob(prompt, 4)
    llama.engine().add(job)
    assert "not among the model's 96" in str(job.error)


def test_unread_counters_do_not_pile_up(rig_of):
    engine = rig_of("smollm3").engine()
    for length in (3, 4):
        engine.add(job_of(length, 400))
    pending = []
    for _ in range(70):
        engine.step()
        graph = io.StringIO()
        mx.export_to_dot(graph, arrays_of(engine._batch._generator._generation_batch.prompt_cache))
        pending.append(graph.getvalue().count("Add"))
    assert pending[-1] < 20 < max(pending)
