import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.errors import InvalidRequest
from runner.generation.loop_guard import LoopGuard
from tutti_proto import generation_pb2 as pb


def first_loop(tokens, **settings):
    guard = LoopGuard(pb.LoopGuard(**settings))
    return next((count for count, token in enumerate(tokens, 1) if guard.feed(token)), None)


def test_every_period_is_caught_at_the_token_that_makes_it_a_loop():
    for period in range(1, 257):
        tokens = [*range(1000, 1037), *list(range(period)) * (1100 // period + 1)]
        assert first_loop(tokens) == 37 + max(512, 4 * period)


def test_what_falls_short_of_a_loop_is_left_alone():
    assert first_loop(list(range(257)) * 8) is None
    assert first_loop([token for row in range(1, 9) for token in [row] + [0] * 511]) is None
    assert first_loop([0] * 2000, disabled=True) is None


@given(
    st.lists(st.integers(0, 1), max_size=60),
    st.integers(1, 6),
    st.integers(2, 4),
    st.integers(2, 12),
)
def test_it_agrees_with_the_definition(tokens, max_period, min_repeats, min_tokens):
    def loops(end, period):
        span = max(period * min_repeats, min_tokens)
        return (
            span <= end and tokens[end - span : end - period] == tokens[end - span + period : end]
        )

    ends = range(1, len(tokens) + 1)
    expected = next((e for e in ends if any(loops(e, p + 1) for p in range(max_period))), None)
    settings = {"max_period": max_period, "min_repeats": min_repeats, "min_tokens": min_tokens}
    assert first_loop(tokens, **settings) == expected


@pytest.mark.parametrize("setting", [{"max_period": 5000}, {"min_repeats": 1}])
def test_senseless_settings_are_refused(setting):
    with pytest.raises(InvalidRequest, match=next(iter(setting))):
        LoopGuard(pb.LoopGuard(**setting))
