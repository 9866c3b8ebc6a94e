"""The device's sampler means the same as the host's."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.engines import sampling as host
from runner.engines.interface import Next, SamplingParams
from runner.engines.mlx.sampler import NO_TOKEN, Sampler, Truncation, _truncate, sample
from tests.support.engines import PlainRequest, mask_of

SIZE = 700
IDS = st.integers(0, SIZE - 1)
SETTINGS = st.builds(
    SamplingParams,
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
    typical_p=st.sampled_from([1, 1, 0.21, 0.9]),
    repeat_last_n=st.sampled_from([None, 0, 1, 3]),
)


@st.composite
def requests(draw):
    mask = draw(st.none() | st.sets(IDS, min_size=1).map(mask_of))
    prompt = draw(st.lists(IDS, min_size=1))
    return PlainRequest(prompt, 99, draw(SETTINGS), guide=lambda _: Next(mask=mask))


@settings(max_examples=80)
@given(st.lists(requests(), min_size=1, max_size=4), st.integers(0, 999), st.booleans())
def test_both_samplers_choose_the_same_tokens(requests, seed, coarse):
    logits = np.random.default_rng(seed).normal(0, 3, (len(requests), SIZE)).astype(np.float32)
    if coarse:  # as half precision gives them, full of ties
        logits = logits.round()
    ours, theirs = (
        [Sampler(request, SIZE) for request in requests],
        [host.Sampler(request) for request in requests],
    )
    rows = mx.array(logits)
    for _ in range(5):
        tokens = sample(rows, ours)[0].tolist()
        assert tokens == [sampler.sample(logits[n])[0] for n, sampler in enumerate(theirs)]
        for request, token in zip(requests, tokens, strict=True):
            request.accept(token)


@pytest.mark.parametrize(
    "sampling", [SamplingParams(), SamplingParams(top_p=0.9), SamplingParams(top_k=50)]
)
def test_they_agree_on_a_vocabulary_of_real_size(sampling):
    logits = np.random.default_rng(0).normal(0, 4, 201_088).astype(np.float32)
    requests = [
        PlainRequest([1], 1, dataclasses.replace(sampling, seed=seed)) for seed in range(12)
    ]
    rows = mx.array(np.tile(logits, (len(requests), 1)))
    tokens, _ = sample(rows, [Sampler(request, len(logits)) for request in requests])
    expected = [host.Sampler(request).sample(logits)[0] for request in requests]
    assert tokens.tolist() == expected


@pytest.mark.parametrize("top_p", [0.9, 0.95, 0.99])
def test_top_p_counts_a_long_tail(top_p):
    weights = np.arange(1, 151_937) ** -1.4
    wanted = np.searchsorted(weights.cumsum(), top_p * weights.sum()) + 1
    kept = _truncate(mx.array(weights[None].astype(np.float32)), Truncation(top_p=top_p))
    assert (kept > 0).sum().item() == pytest.approx(wanted, rel=0.001)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 17, SIZE - 1])
def test_a_bad_logit_gives_no_token_in_its_own_row(temperature, bad, place):
    logits = np.zeros((3, SIZE), np.float32)
    logits[0, 9], logits[1, place], logits[2, 4] = 50, bad, 50
    rows, sampler = (
        mx.array(logits),
        Sampler(PlainRequest([1], 1, SamplingParams(temperature=temperature)), SIZE),
    )
    assert sample(rows, [sampler] * 3)[0].tolist() == [9, NO_TOKEN, 4]
