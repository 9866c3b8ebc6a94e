"""The Llama architecture."""

from collections.abc import Iterator
from functools import partial

import gguf
import numpy as np

from runner.models.convert import Unconvertible
from runner.models.convert.vocabulary import write_bpe
from runner.models.convert.writer import Array, Weight, renamed
from runner.models.filenames import POOLING
from runner.models.folder import Json, ModelFolder
from runner.models.metadata import SAMPLING_KEYS, sampling_defaults


def write_metadata(folder: ModelFolder, writer: gguf.GGUFWriter) -> None:
    config, rope = folder.config, _rope(folder.config)
    context = config.get("max_position_embeddings", 2048)
    if folder.settings(POOLING):
        raise Unconvertible("it is an embedding model that is not a bert")
    if config.get("hidden_act", "silu") != "silu":
        raise Unconvertible(f"its activation is {config['hidden_act']}")
    if (config.get("sliding_window") or context) < context:
        raise Unconvertible("its attention has a sliding window")
    if rope["type"] not in ("default", "linear", "llama3"):
        raise Unconvertible(f"its RoPE scaling is {rope['type']}")
    if rope.get("partial_rotary_factor", 1) != 1 or config.get("rope_interleaved"):
        raise Unconvertible("its RoPE layout is not the usual one")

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
    tensors = {n: t for n, t in folder.tensors.items() if not n.endswith("rotary_emb.inv_freq")}
    if config.get("tie_word_embeddings") and "model.embed_tokens.weight" in tensors:
        tensors.pop("lm_head.weight", None)  # llama.cpp then uses the embeddings
    for weight in renamed(tensors, gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]):
        rotated = ".attn_q." in weight.name or ".attn_k." in weight.name
        yield weight._replace(load=partial(_interleaved, weight, head_size)) if rotated else weight
    if (rope := _rope(config))["type"] == "llama3":
        yield Weight(
            "rope_freqs.weight", (head_size // 2,), partial(_llama3_rope_factors, rope, head_size)
        )


def _head_size(config: Json) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _rope(config: Json) -> Json:
    """The RoPE settings, from where any release of transformers puts them."""
    rope: Json = {"rope_theta": 10_000}
    rope |= {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    return rope | {"type": rope.get("rope_type", rope.get("type", "default"))}


def _interleaved(weight: Weight, head_size: int) -> Array:
    """Hugging Face rotates each head's two halves together; llama.cpp rotates neighbours."""
    halves = weight.load().reshape(-1, 2, head_size // 2, *weight.shape[1:])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def _llama3_rope_factors(rope: Json, head_size: int) -> Array:
    """What each frequency is divided by: 1 for high ones, `factor` for low, a blend between."""
    frequencies = float(rope["rope_theta"]) ** (-np.arange(0, head_size, 2) / head_size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.interp(turns, [low, high], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / rope["factor"]), np.float32)
