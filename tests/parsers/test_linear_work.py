"""Work is counted, not timed: the lines that run, and the bytes that each step allocates."""

import sys
import tracemalloc

import pytest

from parsers import Format, TextParser
from tests.parsers.long_replies import REPLIES, Tokens

SHORT, LONG = 1000, 4000


def lines_run(steps):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        for step in steps:
            step()
    finally:
        sys.settrace(before)
    return count


def bytes_allocated(steps):
    """Sum each step's peak. This sees a buffer that one line joins or slices again and again."""
    total = 0
    tracemalloc.start()
    try:
        for step in steps:
            tracemalloc.reset_peak()
            held = tracemalloc.get_traced_memory()[0]
            step()
            total += tracemalloc.get_traced_memory()[1] - held
    finally:
        tracemalloc.stop()
    return total


def is_linear(count, steps_for):
    short, long = (steps_for(length) for length in (SHORT, LONG))
    return count(long) / len(long) < 1.2 * count(short) / len(short)


@pytest.mark.parametrize("name", REPLIES)
@pytest.mark.parametrize(("count", "lexer"), [(lines_run, "tokens"), (bytes_allocated, "text")])
def test_work_per_token_does_not_grow(name, count, lexer):
    assert is_linear(count, lambda length: Tokens(REPLIES[name], length).steps(lexer, deltas=True))


def test_one_giant_piece_is_linear_too():
    def lines(reply, repeats):
        parser = TextParser(reply.format, {"f": {}})
        text = reply.head + reply.body * repeats + reply.tail
        return lines_run([lambda: parser.feed(text), parser.finish])

    for name, reply in REPLIES.items():
        repeats = SHORT // len(reply.body)
        assert lines(reply, 4 * repeats) < 4.2 * lines(reply, repeats), name


def test_looking_at_a_growing_header_costs_no_more():
    def lines(length):
        parser = TextParser(Format("harmony"))
        parser.feed("<|channel|>final" + " x<|constrain|>" * length)
        return lines_run([lambda: parser.header])

    assert lines(LONG) == lines(SHORT)


@pytest.mark.parametrize(
    ("count", "reread"),
    [(lines_run, lambda text: [c.upper() for c in text[::50]]), (bytes_allocated, str.upper)],
)
def test_the_counts_notice_a_parser_that_rereads(count, reread):
    def steps(length):
        texts = ["x" * end for end in range(length)]
        return [lambda text=text: reread(text) for text in texts]

    assert not is_linear(count, steps)
