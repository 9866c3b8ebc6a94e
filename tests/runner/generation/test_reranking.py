from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from runner.generation.reranking import PairFormat


def vocabulary(**markers):
    return SimpleNamespace(
        frame=lambda tokens: [8, *tokens, 9],
        encode=lambda spans: [ord(letter) for span in spans for letter in span.text],
        markers=markers,
    )


@pytest.mark.parametrize(
    ("markers", "template", "expected"),
    [
        ({"[SEP]": 9}, "", [8, 1, 9, 2, 9]),
        ({"</s>": 9}, "", [8, 1, 9, 9, 2, 9]),
        ({}, "a{query}b{document}c", [97, 1, 98, 2, 99]),
    ],
)
def test_each_family_joins_the_pair_its_own_way(markers, template, expected):
    assert PairFormat(vocabulary(**markers), template, 99).join([1], [2], False) == expected


@given(st.integers(1, 40), st.integers(1, 40), st.integers(2, 30))
def test_a_long_pair_is_cut_as_the_tokenizers_library_cuts_it(query, document, room):
    reference = Tokenizer(models.WordLevel({"q": 1, "d": 2}))
    reference.pre_tokenizer = pre_tokenizers.Whitespace()
    reference.enable_truncation(room, strategy="longest_first")
    joined = PairFormat(vocabulary(), "", room + 3).join([1] * query, [2] * document, True)
    assert [token for token in joined if token < 8] == reference.encode(
        "q " * query, "d " * document
    ).ids
