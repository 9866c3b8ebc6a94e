import numpy as np
import pytest

from runner.engines.gumbel import BLOCK, gumbel_noise

VOCABULARY = 3 * BLOCK + 7


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_the_odds_are_the_weights(varied):
    # Tokens that share a block, tokens that share a place, and one in the short last block.
    odds = {0: 0.3, 1: 0.02, BLOCK: 0.1, BLOCK + 1: 0.18, 2 * BLOCK + 9: 0.25, VOCABULARY - 1: 0.15}
    weights = np.zeros(VOCABULARY, np.float32)
    weights[list(odds)] = list(odds.values())
    draws = [
        gumbel_noise(*((n, 7) if varied == "seed" else (7, n)), VOCABULARY) for n in range(5000)
    ]
    counts = np.bincount([draw.sample(weights) for draw in draws], minlength=VOCABULARY)
    expected = 5000 * weights[list(odds)]
    assert counts[list(odds)].sum() == 5000
    assert ((counts[list(odds)] - expected) ** 2 / expected).sum() < 20.5  # chi-squared, p = 0.001


def test_a_few_tokens_give_the_same_token_as_the_whole_row():
    random = np.random.default_rng(0)
    for seed in range(200):
        ids = np.sort(random.choice(VOCABULARY, 30, replace=False))
        weights = np.zeros(VOCABULARY, np.float32)
        weights[ids] = random.random(30)
        draw = gumbel_noise(2**64 - 1 - seed, 0, VOCABULARY)
        assert draw.sample_among(ids, weights[ids]) == draw.sample(weights)


def test_rounding_in_the_logits_seldom_changes_the_token():
    random = np.random.default_rng(0)
    logits = random.normal(0, 3, 50_000).astype(np.float32)
    rounded = logits + random.normal(0, 1e-3, 50_000).astype(np.float32)
    first, second = np.exp(logits), np.exp(rounded)
    draws = [gumbel_noise(seed, 0, 50_000) for seed in range(2000)]
    assert sum(draw.sample(first) != draw.sample(second) for draw in draws) <= 6
