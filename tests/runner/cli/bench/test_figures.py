from random import Random

import pytest
from huggingface_hub import try_to_load_from_cache
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from runner.cli.bench import texts
from runner.cli.bench.client import TimedReply
from runner.cli.bench.quartiles import Quartiles, rounded
from runner.cli.bench.workloads import longest_gap, totals
from tests.support.models import SMOLLM

EVENTS = (
    b": keepalive\r\n\r\n",
    b'data: {"choices": [{"delta": {"role": "assistant", "content": null}}]}\r\n\r\n',
    b'data:{"choices": [{"delta": {"reasoning": "Hm"}}]}\n\n',
    'data: {"choices": [{"delta": {"content": "é\u2028"}, "finish_reason": "stop"}]}\n\n'.encode(),
    b'data: {"usage": {"completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 7}}}\n\n',
)


def test_only_text_counts_as_a_token_arriving():
    reply = TimedReply(sent=-1, ended=9)
    reply.read(enumerate(EVENTS))
    assert (reply.arrivals, reply.first_token, reply.seconds) == ([2, 3], 3, 10)


@given(st.integers(1, 200))
def test_a_reply_is_the_same_however_its_bytes_are_split(size):
    data, reply = b"".join(EVENTS), TimedReply(0, 1)
    reply.read((0, data[at : at + size]) for at in range(0, len(data), size))
    assert (reply.content, reply.tokens, reply.cached_tokens) == ("é\u2028", 3, 7)
    assert reply.finished


def test_a_rate_is_all_tokens_over_the_whole_span():
    figures = totals([TimedReply(0, 2, [1], tokens=10), TimedReply(1, 4, [4], tokens=30)])
    assert (figures["tokens_per_second"], figures["first_token_ms"]) == (10, 2000)


@pytest.mark.parametrize(
    ("moments", "gap"),
    [([0, 9, 11, 14, 16, 21, 40], 5), ([8, 30], 22), ([3, 12, 13, 20], 9), ([], 10)],
)
def test_a_pause_counts_whole_if_it_overlaps_the_long_prompt(moments, gap):
    assert longest_gap(moments, 10, 20) == gap


def test_quartiles_ignore_an_outlier():
    assert str(Quartiles.of([3, 1, 1000, 2, 4])) == "3.00 (2.00 to 4.00)"
    assert str(Quartiles.of([7])) == "7.00"


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0"), (0.98765, "0.988"), (-12.34, "-12.3"), (12345.6, "12,346"), (1e-9, "0.000")],
)
def test_rounding(value, text):
    assert rounded(value) == text


def test_instructions_are_as_long_as_asked():
    tokenizer = Tokenizer.from_file(try_to_load_from_cache(SMOLLM, "tokenizer.json"))
    assert len(tokenizer.encode(texts.instructions(Random(0), 2000))) == pytest.approx(2000, abs=20)


def test_successive_edits_have_different_code():
    assert len({texts.edit_request(Random(0), number)[1] for number in range(20)}) == 20
