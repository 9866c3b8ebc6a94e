import json
import os
from concurrent.futures import ThreadPoolExecutor

import gguf
import mlx.core as mx
import numpy as np
import pytest
from llama_cpp import Llama
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from runner.errors import RunnerError
from runner.models.convert import writer
from runner.models.convert.vocabulary import _PRE_TOKENIZERS
from runner.models.files import fetch, local_files, stored_path
from runner.models.resolve import resolve_profile
from tests.support.models import MINILM, SMOLLM

TEXTS = ["Hello, wörld! It's 12345.\n\n  def f(x):\treturn x  ", "naïve café 你好 🙂 unaffable"]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def configure(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return config


def random_llama(folder, dtype=mx.bfloat16, **changes):
    """Put random weights in the folder, and return MLX's model of them."""
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "rope_theta": 500}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = llama.Model(llama.ModelArgs.from_dict(configure(folder, **shape | heads | changes)))
    random = np.random.default_rng(0)
    weights = {
        name: mx.array(random.normal(name.endswith("norm.weight"), 0.15, old.shape)).astype(dtype)
        for name, old in tree_flatten(model.parameters())
    }
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return model.load_weights([(name, w.astype(mx.float32)) for name, w in weights.items()])


def conversions(tmp_path):
    return [path for path in (tmp_path / "cache").rglob("*.*") if path.suffix != ".lock"]


@pytest.mark.parametrize(
    ("quant", "changes", "tolerance"),
    [
        ("", {}, 0.01),
        ("", {"tie_word_embeddings": True, "dtype": mx.float16}, 0.01),
        ("", {"head_dim": 32, "attention_bias": True, "mlp_bias": True}, 0.01),
        ("", {"rope_scaling": LLAMA3_ROPE}, 0.01),
        ("", {"rope_scaling": {"type": "linear", "factor": 4.0}}, 0.01),
        (":BF16", {}, 0.03),
        (":Q8_0", {}, 0.06),
        (":Q4_0", {}, 0.5),
    ],
)
def test_a_converted_llama_gives_mlxs_logits(spec, folder, quant, changes, tolerance):
    original = random_llama(folder, **changes)
    tokens = list(range(20, 68))
    path = fetch(spec(f"{folder}{quant}")).path
    converted = Llama(
        str(path), n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    converted.eval(tokens)
    expected = np.array(original(mx.array([tokens]))[0])
    error = np.linalg.norm(converted.scores[: len(tokens)] - expected) / np.linalg.norm(expected)
    assert error < tolerance


@pytest.mark.parametrize("repo", [SMOLLM, MINILM])
def test_a_real_tokenizer_survives_conversion(spec, repo):
    original = Tokenizer.from_file(str(stored_path(spec(repo)) / "tokenizer.json"))
    original.no_padding()
    converted = Llama(str(fetch(spec(repo)).path), vocab_only=True, verbose=False)
    for text in TEXTS:
        assert converted.tokenize(text.encode()) == original.encode(text).ids


@pytest.mark.parametrize("style", ["normalizer", "metaspace"])
def test_a_sentencepiece_tokenizer_survives_conversion(spec, folder, style):
    original = Tokenizer(models.BPE(byte_fallback=True))
    if style == "normalizer":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        original.normalizer = normalizers.Sequence(steps)
    else:
        original.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    markers, bytes_ = ["<unk>", "<s>", "</s>"], [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=markers + bytes_)
    original.train_from_iterator(TEXTS[0].split(), trainer)
    saved = json.loads(original.to_str())
    saved["added_tokens"] = saved["added_tokens"][: len(markers)]
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    converted = Llama(str(fetch(spec(folder)).path), vocab_only=True, verbose=False)
    chat = f"<s>{TEXTS[0]}</s>{TEXTS[1]}"
    assert converted.tokenize(chat.encode(), special=True) == original.encode(chat).ids


@pytest.mark.parametrize(
    ("splits", "whole_words"), [key for key in _PRE_TOKENIZERS if "ByteLevel" not in key[0]]
)
def test_llamacpp_splits_text_as_each_known_pattern_does(spec, folder, splits, whole_words):
    original = Tokenizer(models.BPE(ignore_merges=whole_words))
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    original.pre_tokenizer = bytes_  # trained without splits, so that any wrong split shows
    trainer = trainers.BpeTrainer(vocab_size=340, initial_alphabet=bytes_.alphabet())
    original.train_from_iterator(TEXTS, trainer)
    split = pre_tokenizers.Split(Regex(*splits), "isolated")
    original.pre_tokenizer = pre_tokenizers.Sequence([split, bytes_])
    original.save(str(folder / "tokenizer.json"))
    converted = Llama(str(fetch(spec(folder)).path), vocab_only=True, verbose=False)
    for text in TEXTS:
        assert converted.tokenize(text.encode()) == original.encode(text).ids


def test_a_conversion_keeps_the_profile(spec, folder):
    stops = list(Tokenizer.from_file(str(folder / "tokenizer.json")).get_added_tokens_decoder())
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": stops, "temperature": 0.6, "top_k": 20})
    )
    original, converted = (resolve_profile(fetch(spec(folder, e))) for e in ("mlx", "llamacpp"))
    assert converted == original
    assert converted.sampling == {"temperature": 0.6, "top_k": 20}


def test_a_model_is_converted_once_however_many_ask(spec, folder, monkeypatch, tmp_path):
    written, write = [], writer.write
    monkeypatch.setattr(writer, "write", lambda *order: written.append(order) or write(*order))
    before = sorted(folder.iterdir())
    assert local_files(spec(folder)) is None
    with ThreadPoolExecutor(3) as pool:
        (path,) = {files.path for files in pool.map(fetch, [spec(folder)] * 3)}
    assert len(written) == 1 and local_files(spec(folder)).path == path
    assert conversions(tmp_path) == [path] and sorted(folder.iterdir()) == before


def test_changed_weights_and_a_damaged_conversion_are_converted_again(spec, folder, tmp_path):
    first = fetch(spec(folder)).path
    whole = first.read_bytes()
    first.write_bytes(whole[:-100])
    assert fetch(spec(folder)).path.read_bytes() == whole
    os.utime(folder / "model.safetensors", (1, 1))
    assert [fetch(spec(folder)).path] == conversions(tmp_path) != [first]


def test_a_conversion_that_fails_halfway_leaves_nothing(spec, folder, monkeypatch, tmp_path):
    def full(*_):
        (partial,) = conversions(tmp_path)
        assert partial.suffix != ".gguf"
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", full)
    with pytest.raises(RunnerError, match=r"No space left.*XDG_CACHE_HOME"):
        fetch(spec(folder))
    assert not conversions(tmp_path) and local_files(spec(folder)) is None


@pytest.mark.parametrize(
    ("changes", "quant", "words"),
    [
        ({"model_type": "qwen3"}, "", "its architecture is qwen3"),
        ({"quantization": {"bits": 4}}, "", "already quantized"),
        ({"rope_scaling": {"type": "yarn"}}, "", "RoPE scaling is yarn"),
        ({"sliding_window": 16}, "", "sliding window"),
        ({}, ":Q4_K_M", "Q4_K_M cannot be made here, only F32"),
    ],
)
def test_what_would_not_convert_faithfully_is_refused(spec, folder, changes, quant, words):
    configure(folder, **changes)
    with pytest.raises(RunnerError, match=f"{words}.*ask for a GGUF"):
        fetch(spec(f"{folder}{quant}"))
