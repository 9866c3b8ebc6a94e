"""Random traffic, checked against a model that has no cache."""

import mlx.core as mx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.engines.interface import Next, Sampling
from runner.engines.mlx import solo
from tests.support.engines import PlainJob, finish, mask_of, run
from tests.support.random_mlx import prompt_of

SAMPLINGS = [
    Sampling(temperature=0),
    Sampling(temperature=0, logit_bias={1: 50, 2: 50}),
    Sampling(seed=1, top_k=5, repetition_penalty=1.2, frequency_penalty=0.4),
]
STEERS = [
    None,
    lambda job: len(job.reply) % 4 == 3 and Next((3, 4), mask_of([5, 6, 7])),
    lambda job: len(job.reply) == 2 and Next(tuple(range(36))),
]


@settings(max_examples=4)
@given(random=st.randoms(use_true_random=True))
def test_any_traffic_gives_the_tokens_of_a_cold_run(rig, chunk, monkeypatch, random):
    monkeypatch.setattr(solo, "_LEARNING_RATE", 0)
    chunk(random.choice([5, 16, 64]))
    footprint = rig.model.footprint
    room = random.choice([None, 2 * footprint.at(150) + 3 * footprint.fixed])
    engine, jobs, dropped = rig.engine(speculate=True, cache_bytes=room, context=400), [], []
    for _ in range(6):
        source = random.choice(jobs).tokens[:100] if jobs else []
        prompt = source[: random.choice([0, 20, 1000, random.randrange(100)])]
        prompt += prompt_of(random.randrange(not prompt, 25), random.randrange(1000))
        job = PlainJob(
            prompt,
            random.choice([1, 5, 14, 44]),
            random.choice(SAMPLINGS),
            steer=random.choice(STEERS),
            steers=random.random() < 0.5,
            stops={random.randrange(30)},
            checkpoints=sorted(random.sample(range(len(prompt) + 1), 2)),
            top_logprobs=0,
        )
        jobs.append(job)
        engine.add(job)
        for _ in range(random.choice([0, 0, 1, 3, 11])):
            engine.step()
        if random.random() < 0.2:
            dropped.append(random.choice(jobs))
            engine.drop(dropped[-1])
    finish(engine, *(job for job in jobs if job not in dropped))
    assert engine.prefill_backlog == 0
    rig.oracle.check(*jobs)


@pytest.mark.parametrize("architecture", ["gemma4_text", "qwen3_5"])
def test_half_precision_runs_as_it_would_on_a_gpu(rig_of, monkeypatch, architecture):
    monkeypatch.setattr("runner.engines.mlx.model.on_cpu", lambda: False)
    rig = rig_of(architecture, dtype=mx.bfloat16)
    jobs = [PlainJob(prompt_of(20 + n), 6, SAMPLINGS[n], top_logprobs=2) for n in range(3)]
    run(rig.engine(speculate=True), *jobs)
    assert rig.model.weight_bytes * 2 == rig_of(architecture).model.weight_bytes
    for job in jobs:
        logits = rig.oracle.logits(job.tokens)[job.prompt_length - 1]
        assert (job.error, len(job.reply)) == (None, 6)
        assert logits.max() - logits[job.logprobs[0].top[0][0]] < 0.3
