import json
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from types import SimpleNamespace

import gguf
import mlx.core as mx
import numpy as np
import psutil
import pytest
from llama_cpp import Llama
from mlx.utils import tree_flatten
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from runner.errors import RunnerError
from runner.models.convert import BITS, writer
from runner.models.convert.vocabulary import _PRE_TOKENIZERS
from runner.models.files import fetch, local_files, stored_path
from runner.models.resolve import resolve_profile
from tests.support.models import MINILM, SMOLLM
from tests.support.processes import wait_for

TEXTS = ["Hello, wörld! It's 12345.\n\n  def f(x):\treturn x  ", "naïve café 你好 🙂 unaffable"]
# K-quants take rows of 256.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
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
    config = configure(folder, **shape | heads | changes)
    module = import_module(f"mlx_lm.models.{config['model_type']}")
    model = module.Model(module.ModelArgs.from_dict(config))
    random = np.random.default_rng(0)
    weights = {
        name: mx.array(random.normal(name.endswith("norm.weight"), 0.15, old.shape)).astype(dtype)
        for name, old in tree_flatten(model.parameters())
    }
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return model.load_weights([(name, w.astype(mx.float32)) for name, w in weights.items()])


def tensors_of(path):
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}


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
        ("", {"model_type": "smollm3", "num_hidden_layers": 4, "tie_word_embeddings": True}, 0.01),
        ("", {"model_type": "qwen2", "head_dim": None, "sliding_window": 16}, 0.01),
        ("", {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": False}, 0.01),
        (":q6_k", WIDE, 0.2),
        (":Q4_K_M", WIDE | {"model_type": "qwen3"}, 0.5),
        (":BF16", {}, 0.03),
        (":Q8_0", {}, 0.06),
        (":Q4_0", {}, 0.5),
    ],
)
def test_a_conversion_gives_mlxs_logits(spec, folder, monkeypatch, quant, changes, tolerance):
    monkeypatch.setattr(writer, "_CHUNK_VALUES", 1500)  # so that chunks end inside heads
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

    monkeypatch.setattr(writer, "_chunks", full)
    with pytest.raises(RunnerError, match=r"No space left.*XDG_CACHE_HOME"):
        fetch(spec(folder))
    assert not conversions(tmp_path) and local_files(spec(folder)) is None


def test_converting_holds_no_whole_tensor(spec, folder, monkeypatch):
    monkeypatch.setattr(writer, "_CHUNK_VALUES", 2**16)
    random_llama(folder, intermediate_size=2**16, num_hidden_layers=1)
    tracemalloc.start()
    fetch(spec(folder))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**16 * 64  # half of one matrix


def test_the_disk_must_hold_both_copies_before_converting_starts(spec, folder, monkeypatch):
    random_llama(folder)
    room = SimpleNamespace(free=(folder / "model.safetensors").stat().st_size * 1.2)
    monkeypatch.setattr("shutil.disk_usage", lambda _: room)
    with pytest.raises(RunnerError, match=r"No space for .*XDG_CACHE_HOME"):
        fetch(spec(f"{folder}:Q8_0"), lambda *_: pytest.fail("it has started"))
    assert fetch(spec(folder)).path.exists()


def test_a_missing_output_matrix_is_not_replaced_by_the_embeddings(spec, folder):
    random_llama(folder, tie_word_embeddings=True)
    configure(folder, tie_word_embeddings=False)
    with pytest.raises(RunnerError, match="lacks the weights of lm_head"):
        fetch(spec(folder))


def test_quantizing_reports_its_stages_and_keeps_only_the_result(spec, folder, tmp_path):
    random_llama(folder, **WIDE)
    stages = {}
    files = fetch(spec(f"{folder}:Q4_K_M"), lambda *state: stages.update({state[2]: state[:2]}))
    assert list(stages) == ["converting", "quantizing"]
    assert all(done == total > 0 for done, total in stages.values())
    assert files.metadata.quantization == "Q4_K_M" and conversions(tmp_path) == [files.path]
    assert all(writer.file_type(quant) is not None for quant in BITS)


def test_a_quantizer_that_fails_gives_its_reason_and_leaves_nothing(spec, folder, tmp_path):
    weights = dict(mx.load(str(folder / "model.safetensors")))
    weights["model.norm.weight"] *= mx.nan
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    with pytest.raises(RunnerError, match=r"cannot quantize.*invalid data"):
        fetch(spec(f"{folder}:Q8_0"))
    assert not conversions(tmp_path)


def test_a_killed_conversion_leaves_no_process_and_no_model(spec, folder, tmp_path):
    program = (
        "import sys, pathlib; from runner.models.convert import convert\n"
        "def hang(done, total, stage):\n"
        "    if stage == 'quantizing': print(flush=True); sys.stdin.read()\n"
        "convert(pathlib.Path(sys.argv[1]), 'Q8_0', 'm', hang)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", program, folder], **pipes) as parent:
        parent.stdout.readline()
        (child,) = parent.children()
        parent.kill()
    wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert local_files(spec(f"{folder}:Q8_0")) is None
    assert [fetch(spec(f"{folder}:Q8_0")).path] == conversions(tmp_path)


@pytest.mark.parametrize("leftover", ["model.safetensors", "model-00001-of-00003.safetensors"])
def test_the_index_says_which_weights_are_the_model(spec, folder, leftover):
    random_llama(folder)
    clean = tensors_of(fetch(spec(folder)).path)
    weights = dict(sorted(mx.load(str(folder / "model.safetensors")).items()))
    mx.eval(weights)
    (folder / "model.safetensors").unlink()
    mx.save_safetensors(str(folder / leftover), {name: -w for name, w in weights.items()})
    index = {
        name: f"model-0000{1 + (n > 9)}-of-00002.safetensors" for n, name in enumerate(weights)
    }
    for file in set(index.values()):
        mx.save_safetensors(str(folder / file), {n: weights[n] for n in index if index[n] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    assert tensors_of(fetch(spec(folder)).path) == clean
    for_mlx = fetch(spec(folder, "mlx")).path.glob("model*.safetensors")
    assert {path.resolve().name for path in for_mlx} == set(index.values())
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(RunnerError, match="model-00002-of-00002"):
        fetch(spec(folder))


def test_two_saves_with_no_index_are_not_guessed_at(spec, folder):
    (folder / "model.safetensors").rename(folder / "model-a.safetensors")
    (folder / "model-b.safetensors").symlink_to("model-a.safetensors")
    with pytest.raises(RunnerError, match=r"both hold .*left over"):
        fetch(spec(folder))


def test_an_index_of_files_that_are_gone_is_ignored(spec, folder, engine_name):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert fetch(spec(folder, engine_name)).metadata.architecture == "llama"


@pytest.mark.parametrize("form", ["file", "list", "mapping"])
def test_a_tool_use_template_is_read_and_converted(spec, folder, engine_name, form):
    templates = {"default": "plain", "tool_use": "tooled"}
    (folder / "chat_template.jinja").unlink()
    if form == "file":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tooled")
        (folder / "chat_template.jinja").write_text("plain")
    else:
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        config = {"chat_template": listed if form == "list" else templates}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    metadata = fetch(spec(folder, engine_name)).metadata
    assert (metadata.template, metadata.tool_template) == ("plain", "tooled")


@pytest.mark.parametrize(
    ("changes", "quant", "words"),
    [
        ({"model_type": "gemma3"}, "", "its architecture is gemma3"),
        (
            {"model_type": "smollm3", "num_hidden_layers": 4, "no_rope_layers": [1] * 4},
            "",
            "fourth",
        ),
        ({"model_type": "qwen2", "sliding_window": 16, "use_sliding_window": True}, "", "sliding"),
        ({"model_type": "qwen3", "attention_bias": True}, "", "biases"),
        ({"quantization": {"bits": 4}}, "", "already quantized"),
        ({"rope_scaling": {"type": "yarn"}}, "", "RoPE scaling is yarn"),
        ({"sliding_window": 16}, "", "sliding window"),
        ({}, ":IQ2_XS", "IQ2_XS cannot be made here, only F32"),
    ],
)
def test_what_would_not_convert_faithfully_is_refused(spec, folder, changes, quant, words):
    configure(folder, **changes)
    with pytest.raises(RunnerError, match=f"{words}.*ask for a GGUF"):
        fetch(spec(f"{folder}{quant}"))
