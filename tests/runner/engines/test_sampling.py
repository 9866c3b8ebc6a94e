import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.engines.gumbel import gumbel_noise
from runner.engines.interface import Next, SamplingParams
from runner.engines.sampling import Sampler, SamplingError, choose, logprobs
from tests.support.engines import PlainRequest, mask_of


def by_the_book(logits, prompt, reply, allowed, rule):
    """generation.proto, one field after another, with no short cuts."""
    scores = logits.astype(np.float64)
    for token, bias in rule.logit_bias.items():
        scores[token] += bias
    window = 10**6 if rule.repeat_last_n is None else rule.repeat_last_n
    for token in set([*prompt, *reply][::-1][:window]):
        scores[token] *= rule.repetition_penalty ** (-1 if scores[token] > 0 else 1)
    for token in set(latest := reply[::-1][:window]):
        scores[token] -= rule.presence_penalty + rule.frequency_penalty * latest.count(token)
    ranked = sorted(allowed, key=lambda token: -scores[token])
    if not rule.temperature:
        return ranked[0]
    ranked = ranked[: rule.top_k or None]
    odds = np.exp((scores[ranked] - scores[ranked[0]]) / rule.temperature)
    if rule.typical_p < 1:
        chances = odds / odds.sum()
        order = np.argsort(np.abs(-np.log(chances) + (chances * np.log(chances)).sum()))
        typical = np.sort(order[np.cumsum(chances[order]) - chances[order] < rule.typical_p])
        ranked, odds = np.array(ranked)[typical], odds[typical] / odds[typical].max()
    kept = np.cumsum(odds) - odds < rule.top_p * odds.sum()
    kept &= odds >= rule.min_p
    kept[0] = True
    weights = np.zeros(len(logits), np.float32)
    weights[ranked] = odds * kept
    return gumbel_noise(rule.seed, len(reply), len(logits)).sample(weights)


TOKENS = st.integers(0, 19)
RULES = st.builds(
    SamplingParams,
    logit_bias=st.dictionaries(TOKENS, st.sampled_from([-100, -1.5, 6, 100]), max_size=2),
    repetition_penalty=st.sampled_from([1, 0.6, 1.7]),
    presence_penalty=st.sampled_from([0, -2, 1.5]),
    frequency_penalty=st.sampled_from([0, -1, 0.7]),
    temperature=st.sampled_from([0, 0.3, 1, 2]),
    top_k=st.sampled_from([0, 1, 3, 40, 10**6]),
    top_p=st.sampled_from([1, 0, 0.5, 0.9, 0.999]),
    min_p=st.sampled_from([0, 0.001, 0.2, 1]),
    seed=st.integers(0, 2**64 - 1),
    typical_p=st.sampled_from([1, 1, 0.2, 0.9]),
    repeat_last_n=st.sampled_from([None, 0, 1, 3]),
)


@settings(max_examples=200)
@given(
    RULES,
    st.sampled_from([20, 300, 1100, 3001]),
    st.sampled_from([None, 0.05, 0.9]),
    st.lists(TOKENS, min_size=1, max_size=5),
)
def test_the_sampler_follows_the_protocols_order(rule, vocabulary, share_allowed, prompt):
    random = np.random.default_rng(rule.seed)
    request = PlainRequest(prompt, 9, rule)
    sampler = Sampler(request)
    for _ in range(3):
        logits = random.normal(0, 2, vocabulary).astype(np.float32)
        logits[:20] += 3
        logits.flags.writeable = False
        allowed = range(vocabulary)
        if share_allowed:
            allowed = [0, *(t for t in range(1, vocabulary) if random.random() < share_allowed)]
            request.next = Next(mask=mask_of(allowed))
        token, _ = sampler.sample(logits)
        assert token == by_the_book(logits, prompt, request.reply, allowed, rule)
        request.accept(token)


@pytest.mark.parametrize("rule", [{"top_k": 3}, {"top_p": 0.003}])
def test_ties_go_to_the_lower_ids(rule):
    flat = np.zeros(1000, np.float32)
    assert {choose(flat, None, SamplingParams(**rule), n) for n in range(60)} == {0, 1, 2}


@pytest.mark.parametrize("size", [63, 64, 640, 2561, 200_003])
@pytest.mark.parametrize("count", [1, 5, 40])
def test_the_likeliest_tokens_are_found_wherever_they_lie(size, count):
    logits = np.random.default_rng(size).normal(0, 2, size).round(1).astype(np.float32)
    logits[-1] = logits.max()
    expected = np.argsort(-logits, kind="stable")[:count].tolist()
    assert [id for id, _ in logprobs(logits, 0, count).top] == expected


def test_a_bias_on_a_token_past_the_vocabulary_is_ignored():
    request = PlainRequest([0], 1, SamplingParams({1: 5, 99: 100}, temperature=0))
    assert Sampler(request).sample(np.zeros(3, np.float32)) == (1, None)


def test_logprobs_are_the_models_own_whatever_the_settings():
    logits = np.log(np.array([0.1, 0.6, 0.3], np.float32)) + 40
    request = PlainRequest([0], 1, SamplingParams({0: 100}, temperature=0.2), top_logprobs=2)
    token, reported = Sampler(request).sample(logits)
    assert (token, math.exp(reported.chosen)) == (0, pytest.approx(0.1, abs=1e-4))
    assert [(id, round(math.exp(value), 3)) for id, value in reported.top] == [(1, 0.6), (2, 0.3)]
    assert len(logprobs(logits, 0, 20).top) == 3


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("logits", "mask", "reason"),
    [
        ([1, math.nan, 2], None, "not numbers"),
        ([1, math.inf, 2], None, "not numbers"),
        ([1, 2, 3], mask_of([]), "allows no token"),
        ([1, 2, 3], np.zeros(0, np.int32), "allows no token"),
        ([1, 2, 3], mask_of([40]), "allows no token"),
        ([-math.inf, 2, 3], mask_of([0]), "allows no token"),
    ],
)
def test_no_token_is_made_up(logits, mask, reason, temperature):
    with pytest.raises(SamplingError, match=reason):
        choose(np.array(logits, np.float32), mask, SamplingParams(temperature=temperature), 0)
