"""Tiny models with random weights, each as a GGUF and as a folder for MLX with the same numbers.

Both have the vocabulary and the chat template of `random_gguf`, and never write their stop token.
"""

import hashlib
import json
import shutil
from importlib import import_module
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from filelock import FileLock
from gguf.vocab import bytes_to_unicode
from mlx.utils import tree_flatten
from safetensors.numpy import save_file

from tests.support import random_gguf
from tests.support.models import ROOT
from tests.support.random_gguf import VOCABULARY, WINDOW

_HEAD = 16
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": _HEAD,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "eos_token_id": VOCABULARY - 1,
}
_EXPERTS = 2  # with all in use, no near tie between them can tip a reply
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 128,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,  # as gpt-oss states. Both engines ignore it; one alone would break the pair
}
# By llama.cpp's name for the architecture.
_CONFIGS = {
    "llama": {"model_type": "llama"},
    # Its fourth layer has no RoPE, and its GGUF interleaves that one's keys all the same.
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3"},
    "qwen3moe": {
        "model_type": "qwen3_moe",
        "num_experts": _EXPERTS,
        "num_experts_per_tok": _EXPERTS,
        "moe_intermediate_size": 64,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 4,
        "sliding_window": WINDOW,
        "num_local_experts": _EXPERTS,
        "num_experts_per_tok": _EXPERTS,
        "rope_scaling": _YARN,
    },
}
ARCHITECTURES = tuple(_CONFIGS)
_RENAMED = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
    "mlp.gate.": "ffn_gate_inp.",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{
        f"mlp.{block}{part}_proj": f"ffn_{part}{suffix}"
        for part in ("gate", "up", "down")
        for block, suffix in (("experts.", "_exps"), ("switch_mlp.", "_exps"), ("", ""))
    },
}


def random_pair(engine, architecture="llama", *, seed=0, rope_base=10_000):
    """That engine's path to the model, built once. Another `seed` gives other weights."""
    sources = Path(__file__).read_bytes() + Path(random_gguf.__file__).read_bytes()
    name = f"{architecture}-{seed}-{rope_base}-{hashlib.sha256(sources).hexdigest()[:8]}"
    folder = ROOT / ".cache" / "pairs" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            config = _COMMON | _CONFIGS[architecture] | {"rope_theta": rope_base}
            weights = _weights(config, seed)
            _write_folder(draft / "model", config, weights)
            _write_gguf(draft / "model.gguf", architecture, config, weights)
            draft.rename(folder)
    return folder / ("model.gguf" if engine == "llamacpp" else "model")


def _weights(config, seed):
    module = import_module(f"mlx_lm.models.{config['model_type']}")
    network = module.Model(module.ModelArgs.from_dict(config))
    random, weights = np.random.default_rng(seed), {}
    for name, weight in tree_flatten(network.parameters()):
        values = random.standard_normal(weight.shape)
        if name.endswith("norm.weight"):
            values = (2 if "q_norm" in name else 1) + 0.1 * values
        elif name.endswith("bias"):
            values *= 0.1
        elif name.endswith("weight"):  # attention is sharp, so that a wrong key shows
            values *= (2 if "q_proj" in name else 1) / np.sqrt(weight.shape[-1])
        weights[name] = values.astype(np.float32)
    weights["lm_head.weight"][-2:] = 0
    return weights


def _write_folder(folder, config, weights):
    folder.mkdir(parents=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    pieces = [*bytes_to_unicode().values(), "th"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, [("t", "h")])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|stop|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|start|>", "eos_token": "<|stop|>"}
    settings["chat_template"] = random_gguf.TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _write_gguf(path, architecture, config, weights):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(_HEAD)
    writer.add_rope_freq_base(config["rope_theta"])
    if "num_experts_per_tok" in config:
        writer.add_expert_count(_EXPERTS)
        writer.add_expert_used_count(_EXPERTS)
        writer.add_expert_feed_forward_length(config["intermediate_size"])
    if architecture == "gpt-oss":
        writer.add_sliding_window(WINDOW)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(_YARN["factor"])
        writer.add_rope_scaling_orig_ctx_len(_YARN["original_max_position_embeddings"])
        writer.add_bool(f"{architecture}.rope.scaling.yarn_truncate", _YARN["truncate"])
    random_gguf.add_vocabulary(writer)
    second_norm = "post_attention_norm" if architecture == "gpt-oss" else "ffn_norm"
    for name, values in weights.items():
        if architecture in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
            values = values.reshape(-1, 2, _HEAD // 2, values.shape[1]).swapaxes(1, 2)
            values = values.reshape(weights[name].shape)
        for old, new in (_RENAMED | {"post_attention_layernorm": second_norm}).items():
            name = name.replace(old, new)
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
