"""Tiny MLX models with random weights, one for each kind of cache, and what they should say."""

import json
from importlib import import_module

import mlx.core as mx
import numpy as np
import tokenizers
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from runner.engines.sampling import Sampler

VOCABULARY = 96
WINDOW = 8
POISON = VOCABULARY - 1  # in a poisoned model, reading this token gives NaN

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}
ARCHITECTURES = {
    "llama": {},
    # Its second layer has no rotary positions, and so never reads the cache's.
    "smollm3": {"no_rope_layer_interval": 2},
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
    # GLM-4.7-Flash caches a latent, and expands all of it for any pass of several tokens.
    "glm4_moe_lite": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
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


def write_model(folder, architecture="llama", *, poisoned=False, dtype=mx.float32, bits=None):
    config = COMMON | ARCHITECTURES[architecture] | {"model_type": architecture}
    module = import_module(f"mlx_lm.models.{architecture}")
    mx.random.seed(0)
    network = module.Model(module.ModelArgs.from_dict(config))
    weights = dict(tree_flatten(network.parameters()))
    for name, weight in weights.items():
        if weight.ndim > 1:  # large enough that every token of the past shows in the logits
            weights[name] = mx.random.normal(weight.shape) * 0.25
        if poisoned and "embed_tokens.weight" in name:
            weights[name][POISON] = mx.nan
    network.load_weights(list(weights.items()))
    network.set_dtype(dtype)
    if bits:
        config["quantization"] = {"group_size": 32, "bits": bits}
        nn.quantize(network, **config["quantization"])
    folder.mkdir(parents=True, exist_ok=True)
    network.save_weights(str(folder / "model.safetensors"))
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
        return np.array(self._network(mx.array([tokens]))[0].astype(mx.float32))

    def check(self, *requests):
        """Each request must have the tokens and logprobs that the host's sampler gives on these."""
        for request in requests:
            assert request.error is None
            logits, twin = self.logits(request.tokens), request.twin()
            sampler = Sampler(twin)
            for scores in request.logprobs:
                token, expected = sampler.sample(logits[len(twin.tokens) - 1])
                assert request.tokens[len(twin.tokens)] == token, f"at token {len(twin.reply)}"
                if expected:
                    assert abs(scores.chosen - expected.chosen) < 2e-3
                    assert np.allclose(scores.top, expected.top, atol=2e-3)
                twin.accept(token)
            assert twin.tokens == request.tokens
