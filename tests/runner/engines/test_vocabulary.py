import hashlib

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.engines.mlx.tokenizer import MlxTokenizer
from runner.engines.tokenizer import Span, marker_pattern
from runner.errors import RunnerError
from tests.support.models import ENGINES, SMOLLM
from tests.support.prompts import gguf_tokenizer, tokenizer_of

MODELS = ("harmony", "think", "gemma", SMOLLM)
NORMAL, CONTROL, USER_DEFINED = 1, 3, 4


def decode(tokenizer, tokens):
    return b"".join(tokenizer.pieces[token] for token in tokens).decode()


def vocabulary_file(path, family, tokens, **settings):
    """`tokens` maps each text to its type."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(family)
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return gguf_tokenizer(path)


def byte_level(path, added=()):
    tokens = dict.fromkeys([*gguf.vocab.bytes_to_unicode().values(), "aa"], NORMAL)
    tokens |= {"<|end|>": CONTROL} | dict.fromkeys(added, USER_DEFINED)
    return vocabulary_file(path, "gpt2", tokens, tokenizer_pre="gpt-4o", token_merges=["a a"])


@pytest.mark.parametrize("name", MODELS)
def test_both_engines_see_one_vocabulary(name):
    first, second = (tokenizer_of(name, engine) for engine in ENGINES)
    assert first.vocabulary_hash == second.vocabulary_hash
    assert (first.markers, first.control) == (second.markers, second.control)
    assert first.frame([100]) == second.frame([100])


def test_other_vocabularies_have_other_hashes():
    assert len({tokenizer_of(name).vocabulary_hash for name in MODELS}) == len(MODELS)


@pytest.mark.parametrize("name", MODELS[:3])
@given(data=st.data())
def test_only_spans_that_are_not_literal_give_markers(name, data):
    markers = tokenizer_of(name).markers
    parts = st.lists(st.sampled_from(sorted(markers)) | st.text(max_size=3), max_size=5)
    quoted, marker = "".join(data.draw(parts)), data.draw(st.sampled_from(sorted(markers)))
    for tokenizer in (tokenizer_of(name, engine) for engine in ENGINES):
        tokens = tokenizer.encode([Span(quoted, True), Span(marker), Span(quoted, True)])
        assert [token for token in tokens if token in markers.values()] == [markers[marker]]
        assert decode(tokenizer, tokens) == quoted + marker + quoted


def test_text_merges_across_spans(engine_name):
    tokenizer = tokenizer_of(SMOLLM, engine_name)
    assert tokenizer.encode([Span("hel"), Span("lo", True)]) == tokenizer.encode([Span("hello")])


def test_earlier_turns_are_not_tokenized_again(tmp_path, monkeypatch):
    tokenizer, asked = byte_level(tmp_path / "a.gguf"), []
    native = tokenizer._native
    monkeypatch.setattr(tokenizer, "_native", lambda text: asked.append(text) or native(text))
    first = tokenizer.encode([Span("one<|end|>")])
    assert tokenizer.encode([Span("one<|end|>two")])[: len(first)] == first
    assert asked == ["one", "two"]


def test_padding_changes_no_hash_and_cannot_be_spelled(tmp_path):
    plain, padded = byte_level(tmp_path / "a.gguf"), byte_level(tmp_path / "b.gguf", ["[PAD258]"])
    assert plain.vocabulary_hash == padded.vocabulary_hash
    assert decode(padded, padded.encode([Span("a[PAD258]", True)])) == "a[PAD258]"


@pytest.mark.parametrize("unit", ["a", "A", " ", "\n", "=", "漢", "e\u0301", "=\n"])
def test_a_long_run_does_not_overflow_llama_cpps_stack(tmp_path, unit):
    tokenizer, text = byte_level(tmp_path / "a.gguf"), unit * 100_000
    assert decode(tokenizer, tokenizer.encode([Span(text, True)])) == text


def test_long_text_without_runs_is_not_cut():
    spans = [
        Span('{"key":"aGVsbG8xMjM="},' * 400 + "你好，世界。" * 800 + "Some words. " * 400, True)
    ]
    assert tokenizer_of(SMOLLM, "llamacpp").encode(spans) == tokenizer_of(SMOLLM).encode(spans)


def test_sentencepiece_gains_no_space_inside_a_quoted_marker(tmp_path):
    tokens = {"<unk>": 2, "<s>": CONTROL, "</s>": CONTROL, "<tool>": USER_DEFINED, "▁": NORMAL}
    tokens |= {f"<0x{byte:02X}>": 6 for byte in range(256)}
    tokenizer = vocabulary_file(tmp_path / "a.gguf", "llama", tokens)
    encoded = tokenizer.encode([Span("a<tool></s>", True)])
    assert decode(tokenizer, encoded) == " a<tool></s>" and min(encoded) > 3
    assert tokenizer.frame(encoded) == tokenizer.frame([1, *encoded]) == [1, *encoded]


@given(st.sets(st.text("ab<", min_size=1, max_size=4)), st.text("ab<"))
def test_the_longest_marker_is_matched(markers, text):
    match = marker_pattern(markers).match(text)
    assert (match and match[0]) == max(filter(text.startswith, markers), key=len, default=None)


def test_a_missing_vocabulary_is_named(tmp_path):
    with pytest.raises(RunnerError, match=r"absent.*Download"):
        MlxTokenizer(tmp_path / "absent")


def released_hash(pieces):
    joined = b"\0".join(pieces).replace("▁".encode(), b"").replace(b" ", b"")
    return hashlib.sha256(joined.rstrip(b"\0")).hexdigest()[:16]


@pytest.mark.parametrize("name", ["gemma", SMOLLM])
def test_hashes_are_those_that_released_nodes_send(name):
    tokenizer = tokenizer_of(name)
    assert tokenizer.vocabulary_hash == released_hash(tokenizer.pieces)
    for size, found in list(tokenizer.vocabulary_prefix_hashes.items())[::-17]:
        assert found == released_hash(tokenizer.pieces[:size])


def test_a_vocabulary_with_more_added_tokens_knows_the_shorter_ones_hash(tmp_path):
    short = byte_level(tmp_path / "a.gguf", ["<a>", "[PAD259]", "[PAD260]"])
    long = byte_level(tmp_path / "b.gguf", ["<a>", "<b>", "<c>"])
    other = byte_level(tmp_path / "c.gguf", ["<x>", "<b>", "<c>"])
    assert (short.vocabulary_size, long.vocabulary_size) == (259, 261)
    assert long.vocabulary_prefix_hashes[259] == short.vocabulary_hash
    assert short.vocabulary_hash not in other.vocabulary_prefix_hashes.values()
