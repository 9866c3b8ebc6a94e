"""The device's sampler means the same as the host's."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.engines import sampling as host
from runner.engines.interface import Next, Sampling
from runner.engines.mlx.draws import NO_TOKEN, draw
from runner.engines.mlx.sampler import Sampler
from tests.support.engines import PlainJob, mask_of

SIZE = 700
IDS = st.integers(0, SIZE - 1)
SETTINGS = st.builds(
    Sampling,
    logit_bias=st.dictionaries(
        st.integers(0, SIZE + 9), st.sampled_from([-100, 2, 100]), max_size=4
    ),
    repetition_penalty=st.sampled_from([1, 0.5, 2]),
    presence_penalty=st.sampled_from([0, -1, 1.5]),
    frequency_penalty=st.sampled_from([0, -0.5, 2]),
    temperature=st.sampled_from([1, 0, 1e-9, 0.05, 0.7, 2]),
    top_k=st.sampled_from([0, 1, 2, 40, SIZE, 2**32 - 1]),
    top_p=st.sampled_from([1, 0, 0.31, 0.93]),
    min_p=st.sampled_from([0, 0.05, 1]),
    seed=st.integers(0, 2**64 - 1),
)


@st.composite
def jobs(draw):
    mask = draw(st.none() | st.sets(IDS, min_size=1).map(mask_of))
    prompt = draw(st.lists(IDS, min_size=1))
    return PlainJob(prompt, 99, draw(SETTINGS), steer=lambda _: Next(mask=mask))


@settings(max_examples=80)
@given(st.lists(jobs(), min_size=1, max_size=4), st.integers(0, 999), st.booleans())
def test_both_samplers_choose_the_same_tokens(jobs, seed, coarse):
    logits = np.random.default_rng(seed).normal(0, 3, (len(jobs), SIZE)).astype(np.float32)
    if coarse:  # as half precision gives them, full of ties
        logits = logits.round()
    ours, theirs = [Sampler(job, SIZE) for job in jobs], [host.Sampler(job) for job in jobs]
    rows = mx.array(logits)
    for _ in range(5):
        tokens = draw(rows, [sampler.ask(rows, n) for n, sampler in enumerate(ours)]).tolist()
        assert tokens == [sampler.sample(logits[n])[0] for n, sampler in enumerate(theirs)]
        for job, token in zip(jobs, tokens, strict=True):
            job.accept(token)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(top_p=0.9), Sampling(top_k=50)])
def test_they_agree_on_a_vocabulary_of_real_size(sampling):
    logits = np.random.default_rng(0).normal(0, 4, 201_088).astype(np.float32)
    jobs = [PlainJob([1], 1, dataclasses.replace(sampling, seed=seed)) for seed in range(12)]
    rows = mx.array(np.tile(logits, (len(jobs), 1)))
    tokens = draw(rows, [Sampler(job, len(logits)).ask(rows, n) for n, job in enumerate(jobs)])
    expected = [host.Sampler(job).sample(logits)[0] for job in jobs]
    assert tokens.tolist() == expected


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 17, SIZE - 1])
def test_a_bad_logit_gives_no_token_in_its_own_row(temperature, bad, place):
    logits = np.zeros((3, SIZE), np.float32)
    logits[0, 9], logits[1, place] = 50, bad
    rows, sampler = (
        mx.array(logits),
        Sampler(PlainJob([1], 1, Sampling(temperature=temperature)), SIZE),
    )
    assert draw(rows, [sampler.ask(rows, 0), sampler.ask(rows, 1), 4]).tolist() == [9, NO_TOKEN, 4]
