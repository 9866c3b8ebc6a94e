import random

import pytest

from runner.engines.llamacpp.costs import StepCosts, time_steps

LINE = {1: 1, 5: 2}


def learnt(costs, streams, guesses):
    """The cost of a step with guesses, over that of one without."""
    plain = costs.overhead + streams
    return (plain + guesses) * costs.correction(streams, guesses) / plain


@pytest.mark.parametrize(
    "machine", [{0: 1, 1: 1.9, 12: 9.0}, {0: 1, 1: 1.02, 12: 1.4}], ids=["few cores", "a GPU"]
)
def test_the_cost_of_guesses_is_learnt_through_noise_and_drift(machine):
    costs, dice = StepCosts(LINE), random.Random(0)
    for step in range(400):
        guesses = dice.choice([0, 0, 1, 12])
        noise = dice.uniform(0.95, 1.05) * (20 if step % 37 == 0 else 1)
        costs.record_decoding(1, guesses, machine[guesses] * (1 + step / 100) * noise)
    for guesses, cost in machine.items():
        assert learnt(costs, 1, guesses) == pytest.approx(cost, rel=0.15)
    assert costs.correction(8, 1) == 1, "a batch of streams has costs of its own"


def test_a_size_that_seemed_dear_is_tried_again_in_time():
    costs = StepCosts(LINE)
    for _ in range(20):
        costs.record_decoding(1, 0, 1)
        costs.record_decoding(1, 1, 9)
    assert costs.correction(1, 1) > 3
    for _ in range(2000):
        costs.record_decoding(1, 0, 1)
    assert costs.correction(1, 1) < 1.05


@pytest.mark.parametrize(
    "seconds",
    [{1: 9, 2: 22, 4: 33, 8: 43, 16: 57, 64: 111}, {1: 5, 2: 5, 4: 5, 8: 6, 16: 7, 64: 12}],
    ids=["few cores", "a GPU"],
)
def test_the_first_costs_are_those_timed_at_load(seconds):
    costs = StepCosts(time_steps(seconds.get))
    for rows in (2, 4, 8, 16):
        assert learnt(costs, 1, rows - 1) == pytest.approx(seconds[rows] / seconds[1])
    assert learnt(costs, 4, 4) == pytest.approx(seconds[8] / seconds[4])


def test_a_busy_moment_at_load_leaves_long_guesses_worth_trying():
    costs = StepCosts(time_steps(lambda rows: 1 if rows == 1 else 500))
    assert learnt(costs, 1, 15) == pytest.approx(10)
