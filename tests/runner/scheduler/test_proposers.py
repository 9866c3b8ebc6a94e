import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.scheduler.proposers import NgramProposer, draft_lengths

PASSAGE = list(range(200_000, 200_400))


def following(tokens):
    proposer = NgramProposer()
    for length in range(1, len(tokens) + 1):
        proposer.update(tokens[:length])
    return proposer


def line(overhead, streams=1):
    return lambda drafted: 1 + drafted / (overhead + streams)


def copying(length):
    return following([*PASSAGE, 0, *PASSAGE[:length]])


def test_new_text_gets_no_draft():
    assert draft_lengths([following(PASSAGE)], [9], 9, line(100)) == [0]


def test_the_longest_match_wins_over_the_latest():
    assert following([1, 2, 3, 4, 50, 51, 0, 3, 4, 60, 61, 1, 2, 3, 4]).propose(2) == [50, 51]


def test_a_repeat_goes_on_past_the_end_of_the_text():
    assert following([9, 1, 2, 3, 1, 2]).propose(7) == [3, 1, 2, 3, 1, 2, 3]


def test_a_copy_is_found_again_after_an_edit():
    assert following([*PASSAGE, *PASSAGE[:50], 7, 8, PASSAGE[51]]).propose(3) == PASSAGE[52:55]


def test_drafts_grow_as_a_copy_goes_on():
    lengths = [draft_lengths([copying(n)], [99], 99, line(3))[0] for n in (4, 12, 40, 300)]
    assert 0 < lengths[0] < lengths[1] < lengths[2] < lengths[3]


def test_a_busy_batch_takes_only_the_likeliest_drafts():
    unsure, others = copying(4), [NgramProposer() for _ in range(14)]
    lengths = draft_lengths([unsure, copying(300), *others], [99] * 16, 99, line(3, streams=16))
    assert lengths[0] == 0 < lengths[1]


@pytest.mark.parametrize(
    ("correction", "expected"),
    [(lambda drafts: 20, 0), (lambda drafts: 0.7 if drafts == 63 else 1, 63)],
    ids=["drafts are slow", "one size is cheap"],
)
def test_measured_costs_decide(correction, expected):
    assert draft_lengths([copying(100)], [99], 63, lambda n: line(3)(n) * correction(n)) == [
        expected
    ]


@given(st.lists(st.lists(st.integers(0, 2), max_size=60), max_size=4), st.integers(0, 9))
def test_drafts_keep_within_their_limits(texts, rows):
    proposers = [following(tokens) for tokens in texts]
    lengths = draft_lengths(proposers, range(len(texts)), rows, line(50))
    assert sum(lengths) <= rows
    for limit, (proposer, length) in enumerate(zip(proposers, lengths, strict=True)):
        assert len(proposer.propose(length)) == length <= limit
