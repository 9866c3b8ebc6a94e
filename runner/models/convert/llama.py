"""Llama, and the architectures that differ little from it: SmolLM3, Qwen2 and Qwen3."""

from collections.abc import Iterator
from functools import partial

import gguf
import numpy as np

from runner.errors import RunnerError
from runner.models.convert import VISION_PREFIXES, Unconvertible, architecture_of
from runner.models.convert.vocabulary import write_bpe
from runner.models.convert.writer import Array, Weight, renamed, write_shape
from runner.models.filenames import POOLING
from runner.models.folder import Json, ModelFolder
from runner.models.metadata import SAMPLING_KEYS, ModelKind, folder_kind, sampling_defaults


def write_metadata(folder: ModelFolder, writer: gguf.GGUFWriter) -> None:
    config, rope = folder.config, _rope(folder.config)
    context = config.get("max_position_embeddings", 2048)
    if folder.settings(POOLING):
        raise Unconvertible("it is an embedding model that is not a bert")
    if folder_kind(folder) is ModelKind.RERANKING:
        raise Unconvertible("it is a classifier that is not a bert")
    _check(config, architecture_of(folder), context)
    write_shape(config, writer)
    writer.add_context_length(context)
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_vocab_size(config["vocab_size"])
    if rope["type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(float(rope["factor"]))
    for name, value in sampling_defaults(folder.settings("generation_config.json")).items():
        if name == "top_k":
            writer.add_int32(SAMPLING_KEYS[name], int(value))
        else:
            writer.add_float32(SAMPLING_KEYS[name], value)
    write_bpe(folder, writer)


def weights(folder: ModelFolder) -> Iterator[Weight]:
    config, head_size = folder.config, _head_size(folder.config)
    tensors = {
        name.replace("model.text_model.", "model."): tensor
        for name, tensor in folder.tensors.items()
        if not name.endswith("rotary_emb.inv_freq") and not name.startswith(VISION_PREFIXES)
    }
    if config.get("tie_word_embeddings") and "model.embed_tokens.weight" in tensors:
        tensors.pop("lm_head.weight", None)  # llama.cpp then uses the embeddings
    elif config.get("tie_word_embeddings") is False and "lm_head.weight" not in tensors:
        raise RunnerError(f"{folder.path} lacks the weights of lm_head: download it again")
    architecture = architecture_of(folder)
    interleaves = architecture in ("llama", "smollm3")
    for weight in renamed(tensors, architecture, config["num_hidden_layers"]):
        if interleaves and (".attn_q." in weight.name or ".attn_k." in weight.name):
            yield weight._replace(read=partial(_read_interleaved, weight, head_size))
        else:
            yield weight
    if (rope := _rope(config))["type"] == "llama3":
        factors = _llama3_rope_factors(rope, head_size)
        yield Weight("rope_freqs.weight", factors.shape, "F32", factors.take)


def _check(config: Json, architecture: str, context: int) -> None:
    """Refuse the settings that llama.cpp would ignore."""
    rope, is_llama = _rope(config), architecture == "llama"
    if config.get("hidden_act", "silu") != "silu":
        raise Unconvertible(f"its activation is {config['hidden_act']}")
    slides = is_llama or config.get("use_sliding_window")
    if slides and (config.get("sliding_window") or context) < context:
        raise Unconvertible("its attention has a sliding window")
    if rope["type"] not in ("default", "linear") and not (is_llama and rope["type"] == "llama3"):
        raise Unconvertible(f"its RoPE scaling is {rope['type']}")
    if rope.get("partial_rotary_factor", 1) != 1 or config.get("rope_interleaved"):
        raise Unconvertible("its RoPE layout is not the usual one")
    if architecture in ("smollm3", "qwen3") and (
        config.get("attention_bias") or config.get("mlp_bias")
    ):
        raise Unconvertible("its layers have biases")
    if architecture == "smollm3":
        numbers = range(1, config["num_hidden_layers"] + 1)
        interval = config.get("no_rope_layer_interval", 4)
        has_rope = config.get("no_rope_layers") or [number % interval for number in numbers]
        if any(bool(has_rope[number - 1]) != bool(number % 4) for number in numbers):
            raise Unconvertible("its layers without RoPE are not every fourth")


def _head_size(config: Json) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _rope(config: Json) -> Json:
    """The RoPE settings, from where any release of transformers puts them."""
    rope: Json = {"rope_theta": 10_000}
    rope |= {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    return rope | {"type": rope.get("rope_type", rope.get("type", "default"))}


def _read_interleaved(weight: Weight, head_size: int, rows: Array) -> Array:
    """Hugging Face rotates each head's two halves together; llama.cpp rotates neighbours."""
    order = np.arange(weight.shape[0]).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()
    return weight.read(order[rows])


def _llama3_rope_factors(rope: Json, head_size: int) -> Array:
    """What each frequency is divided by: 1 for high ones, `factor` for low, a blend between."""
    frequencies = float(rope["rope_theta"]) ** (-np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.interp(turns, [low, high], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)
