"""Tiny MLX models with random weights, one for each kind of cache, and what they should say."""

import json
from importlib import import_module

import mlx.core as mx
import numpy as np
import tokenizers
from mlx.utils import tree_flatten

from runner.engines.mlx.library import load_model

VOCABULARY = 96
WINDOW = 8
POISON = VOCABULARY - 1  # in a poisoned model, reading this token gives NaN

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}
ARCHITECTURES = {
    "llama": {},
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},
    # Sliding windows again, and layers that borrow the cache of others.
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "sliding_window": WINDOW,
        "sliding_window_pattern": 2,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    # A recurrent layer, then an attending one.
    "qwen3_5": {
        "full_attention_interval": 2,
        "linear_num_value_heads": 2,
        "linear_num_key_heads": 1,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
    },
    # Both kinds in each layer.
    "falcon_h1": {
        "mamba_d_head": 16,
        "mamba_d_ssm": 32,
        "mamba_d_state": 32,
        "mamba_n_heads": 2,
        "lm_head_multiplier": 1.0,
    },
    # Nothing but recurrent layers.
    "mamba": {
        "state_size": 8,
        "conv_kernel": 4,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_rank": 4,
    },
}


def write_model(folder, architecture="llama", *, poisoned=False, dtype=mx.float32):
    config = _COMMON | ARCHITECTURES[architecture] | {"model_type": architecture}
    module = import_module(f"mlx_lm.models.{architecture}")
    mx.random.seed(0)
    weights = dict(tree_flatten(module.Model(module.ModelArgs.from_dict(config)).parameters()))
    for name, weight in weights.items():
        if weight.ndim > 1:  # large enough that every token of the past shows in the logits
            weights[name] = mx.random.normal(weight.shape) * 0.25
        if poisoned and "embed_tokens.weight" in name:
            weights[name][POISON] = mx.nan
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(
        str(folder / "model.safetensors"), {n: w.astype(dtype) for n, w in weights.items()}
    )
    (folder / "config.json").write_text(json.dumps(config))
    letters = {chr(ord("!") + token): token for token in range(VOCABULARY)}
    tokenizers.Tokenizer(tokenizers.models.BPE(letters, [])).save(str(folder / "tokenizer.json"))
    return folder


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(0, POISON, length).tolist()


class Oracle:
    """Logits from one pass over a whole sequence: no cache, no batch and no code of ours."""

    def __init__(self, folder):
        self._network, _ = load_model(folder)

    def logits(self, tokens):
        """Row `n` is for the token after the first `n + 1`."""
        return np.array(self._network(mx.array([tokens]))[0])
