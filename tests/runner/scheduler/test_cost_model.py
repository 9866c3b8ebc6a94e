import random

import pytest

from runner.engines.interface import Capabilities
from runner.scheduler.cost_model import CostModel

CAPABILITIES = Capabilities(100, 8, 1 << 30, 1 << 10, max_draft_tokens=63, weight_bytes=1 << 24)


def decode(costs, streams, drafted, seconds):
    costs.record_decode((1, streams + drafted, 100, 100), streams, drafted, seconds)


@pytest.mark.parametrize(
    "machine", [{0: 1, 1: 1.9, 12: 9.0}, {0: 1, 1: 1.02, 12: 1.4}], ids=["few cores", "a GPU"]
)
def test_the_cost_of_drafts_is_learnt_through_noise_and_drift(machine):
    costs, dice = CostModel(CAPABILITIES), random.Random(0)
    for step in range(400):
        drafted = dice.choice([0, 0, 1, 12])
        noise = dice.uniform(0.95, 1.05) * (20 if step % 37 == 0 else 1)
        decode(costs, 1, drafted, machine[drafted] * (1 + step / 100) * noise)
    for drafted, cost in machine.items():
        assert costs.draft_cost(1, drafted) == pytest.approx(cost, rel=0.15)
    untried = CostModel(CAPABILITIES).draft_cost(8, 1)
    assert costs.draft_cost(8, 1) == untried, "a batch of streams has costs of its own"


@pytest.mark.parametrize(
    "seconds",
    [{1: 9, 2: 22, 4: 33, 8: 43, 16: 57, 64: 111}, {1: 5, 2: 5, 4: 5, 8: 6, 16: 7, 64: 12}],
    ids=["few cores", "a GPU"],
)
def test_one_step_of_each_size_is_enough(seconds):
    costs = CostModel(CAPABILITIES)
    for tokens, taken in seconds.items():
        decode(costs, 1, tokens - 1, taken)
    for tokens in seconds:
        assert costs.draft_cost(1, tokens - 1) == pytest.approx(seconds[tokens] / seconds[1])


def test_a_length_that_was_slow_once_is_tried_again_in_time():
    costs = CostModel(CAPABILITIES)
    untried = costs.draft_cost(1, 1)
    for _ in range(20):
        decode(costs, 1, 0, 1)
        decode(costs, 1, 1, 9)
    assert costs.draft_cost(1, 1) > 3 * untried
    for _ in range(4000):
        decode(costs, 1, 0, 1)
    assert costs.draft_cost(1, 1) < 1.05 * untried


def test_a_busy_moment_leaves_long_drafts_worth_trying():
    costs = CostModel(CAPABILITIES)
    decode(costs, 1, 0, 1)
    decode(costs, 1, 15, 500)
    assert costs.draft_cost(1, 15) == pytest.approx(10)


def test_the_fixed_cost_and_the_costs_of_tokens_and_cache_come_apart():
    costs, dice = CostModel(CAPABILITIES), random.Random(0)
    for _ in range(60):
        tokens, cached = dice.choice([16, 64, 512]), dice.randrange(8000)
        seconds = (0.5 + 0.002 * tokens + 1e-4 * cached) * dice.uniform(0.95, 1.05)
        costs.record_prefill((1, tokens, cached, tokens * cached), seconds)
    assert costs.prefill.at(0) == pytest.approx((0.5, 0.002), rel=0.2)
    assert costs.prefill.at(5000) == pytest.approx((1.0, 0.002), rel=0.2)
