from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.engines import load_engine
from runner.engines.interface import EngineSettings, Next, Sampling
from runner.engines.llamacpp.context import BATCH_ROWS
from runner.errors import InvalidRequest
from tests.support.engines import PlainJob, checked_job, finish, mask_of, run, saying, text
from tests.support.random_gguf import VOCABULARY, random_gguf

# Leaves a pool of 512 cells for the full-attention model, and of under 1,024 for the others.
TIGHT = {"llama": 140_000, "gpt-oss": 200_000, "mamba": 200_000, "qwen35": 170_000}


def test_requests_join_and_leave_mid_flight(architecture, load, cold):
    engine = load(architecture)
    jobs = [checked_job(text(seed, 5 + 40 * seed), 60 - 7 * seed) for seed in range(6)]
    for job in jobs:
        engine.add(job)
        engine.step()
    engine.drop(jobs[1])
    cut = len(jobs[1].reply)
    reports = finish(engine, jobs[0], *jobs[2:])
    assert len(jobs[1].reply) == cut > 0
    assert max(report.decoded for report in reports) == 5
    cold(architecture).check(*jobs)


def test_a_batch_gives_the_same_greedy_tokens_as_each_request_alone(architecture, load):
    together, alone = ([PlainJob(text(seed, 150), 40) for seed in range(4)] for _ in range(2))
    run(load(architecture), *together)
    for job in alone:
        run(load(architecture, speculate=False), job)
    assert [job.reply for job in together] == [job.reply for job in alone]


@pytest.mark.parametrize("context", [10, 900], ids=["in one batch", "in a batch of its own"])
def test_a_stream_goes_on_while_a_long_prompt_is_read(architecture, load, cold, context):
    engine = load(architecture)
    engine.add(stream := checked_job(text(1, context), 200))
    while not stream.reply:
        engine.step()
    engine.add(long := checked_job(text(2, 2000), 3))
    while not long.reply:
        said, backlog = len(stream.reply), engine.prefill_backlog
        report = engine.step()
        assert len(stream.reply) > said
        assert 0 < report.prefilled == backlog - engine.prefill_backlog <= BATCH_ROWS
    finish(engine, stream, long)
    cold(architecture).check(stream, long)


def test_a_short_prompt_passes_a_long_one(load):
    engine = load("llama")
    engine.add(long := PlainJob(text(1, 3000), 1))
    engine.step()
    run(engine, PlainJob(text(2, 20), 1))
    assert not long.reply


@pytest.mark.parametrize("architecture", ["llama", "gpt-oss", "qwen35"])
def test_a_full_cache_preempts_and_resumes(architecture, load, cold):
    engine = load(architecture, slots=4, cache_bytes=TIGHT[architecture])
    jobs = [checked_job(text(seed, 50), engine.context // 2) for seed in range(4)]
    reports = run(engine, *jobs)
    assert sum(report.prefilled for report in reports) > 4 * 50, "nothing was computed again"
    assert [job.cached_tokens for job in jobs] == [0] * 4
    cold(architecture).check(*jobs)


def test_each_request_may_fill_the_whole_context(architecture, load, cold):
    engine = load(architecture, slots=3, context=512, cache_bytes=TIGHT[architecture])
    jobs = [checked_job(text(seed, 500 - 200 * seed), 12 + 200 * seed) for seed in range(3)]
    run(engine, *jobs)
    assert [len(job.tokens) for job in jobs] == [512] * 3
    cold(architecture).check(*jobs)


def test_forced_tokens_cost_no_steps(architecture, load):
    forced = tuple(text(9, 20))
    steered = PlainJob(text(1, 30), 42, steer=lambda job: Next(forced * (len(job.reply) == 1)))
    reports = run(load(architecture, speculate=False), steered)
    run(load(architecture), plain := PlainJob(steered.tokens[:51], 21))
    assert steered.reply[1:] == [*forced, *plain.reply]
    assert sum(report.decoded for report in reports) == 22


def test_a_seeded_reply_is_the_same_alone_cached_and_batched(architecture, load):
    engine = load(architecture)
    alone, batched, other = (PlainJob(text(1, 90), 40, Sampling(seed=s)) for s in (5, 5, 6))
    run(engine, alone)
    run(engine, other, batched)
    assert alone.reply == batched.reply != other.reply


@pytest.mark.parametrize(
    "options",
    [{"steer": lambda _: Next(mask=mask_of([]))}, {"sampling": Sampling(repetition_penalty=0)}],
    ids=["empty mask", "sampler that raises"],
)
def test_one_failing_request_leaves_its_neighbour_alone(load, cold, options):
    failing, neighbour = PlainJob(text(1, 9), 9, **options), checked_job(text(2, 9), 9)
    run(load("llama"), failing, neighbour)
    assert failing.error
    cold("llama").check(neighbour)


@pytest.mark.parametrize("prompt", [[], [VOCABULARY], [-1], [1] * 257])
def test_a_prompt_that_llamacpp_would_abort_on_is_refused(load, prompt):
    run(load("llama", context=256), job := PlainJob(prompt, 1))
    assert isinstance(job.error, InvalidRequest)


REQUESTS = st.tuples(
    st.integers(0, 99),  # the earlier request that it begins like
    st.floats(0, 1),  # how much of that
    st.integers(1, 150),  # new tokens
    st.integers(1, 120),  # the reply's length
    st.booleans(),  # whether the reply copies the prompt, with edits
    st.integers(0, 12),  # steps until the next request
    st.booleans(),  # whether to cancel the oldest, rather than wait for a slot
)


@settings(max_examples=12)
@given(requests=st.lists(REQUESTS, min_size=6, max_size=14))
def test_any_traffic_in_a_tight_cache_matches_a_cold_run(architecture, cold, requests):
    tight = EngineSettings(threads=1, slots=4, context=512, cache_bytes=TIGHT[architecture])
    jobs, running = [], []
    with closing(load_engine("llamacpp", random_gguf(architecture), tight)) as engine:
        for seed, (parent, share, fresh, count, copies, steps, cancels) in enumerate(requests):
            earlier = jobs[parent % len(jobs)].tokens if jobs else []
            prompt = (earlier[: round(share * len(earlier))] + text(seed, fresh))[:390]
            steer = saying([*prompt[:50], 256, *prompt[51:100]]) if copies else None
            job = checked_job(prompt, count, steer=steer, checkpoints=[len(prompt) // 2])
            if len(running) == engine.slots:
                oldest = running.pop(0)
                engine.drop(oldest) if cancels else finish(engine, oldest)
            engine.add(job)
            jobs.append(job)
            running.append(job)
            for _ in range(steps):
                engine.step()
        finish(engine, *running)
        assert engine.prefill_backlog == 0
    cold(architecture).check(*jobs)
