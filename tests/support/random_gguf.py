"""Tiny models with random weights, one for each kind of KV cache that llama.cpp has.

Their next token depends on the whole context, so a cache that is wrong anywhere changes the reply.
"""

import hashlib
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock
from gguf.vocab import bytes_to_unicode

from tests.support.models import ROOT

# Full attention, a sliding window, a recurrent state, and a recurrent state beside attention.
ARCHITECTURES = ("llama", "gpt-oss", "mamba", "qwen35")
WINDOW = 32
VOCABULARY = 259
_HEADS, _KV_HEADS, _EXPERTS, _STATE, _LATENT = 4, 2, 4, 16, 32
_PER_LAYER, _EYE, _PATCH = 8, 32, 4  # Gemma's inputs to each layer; an encoder's width and patch
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def random_gguf(architecture, width=64, layers=2):
    """The model's path. It is built once, and never writes its stop token."""
    layers += 2 * (architecture == "gemma4")  # which read the cache of those before them
    name = f"{architecture}-{width}x{layers}"
    return _built(name, lambda path: write(path, architecture, width, layers))


def random_projector(kind, width=64):
    """A `gemma4v` or `qwen3vl_merger` encoder, whose tokens are 12 or 8 pixels square."""
    return _built(f"mmproj-{kind}-{width}", lambda path: _write_projector(path, kind, width))


def _built(name, build):
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
    path = ROOT / ".cache" / "random" / f"{name}-{digest}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            build(path.with_suffix(".draft"))
            path.with_suffix(".draft").rename(path)
    return path


def write(path, architecture, width=64, layers=2, edit=None, **writer_options):
    """`edit(writer, tensors)` may change the model before it is written."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    _describe(writer, architecture, width, layers)
    add_vocabulary(writer)
    shapes = {"token_embd": (VOCABULARY, width), "output_norm": (width,)}
    shapes["output"] = (VOCABULARY, width)
    for layer in range(layers):
        block = {"attn_norm": (width,)} | _LAYERS[architecture](width, layer)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    if architecture == "gemma4":
        shapes |= {
            "rope_freqs": (width // _HEADS // 2,),
            "per_layer_token_embd": (VOCABULARY, layers * _PER_LAYER),
            "per_layer_model_proj": (layers * _PER_LAYER, width),
            "per_layer_proj_norm": (_PER_LAYER,),
        }
    if architecture == "phi3":  # LongRoPE
        shapes |= {f"rope_factors_{kind}": (width // _HEADS // 2,) for kind in ("long", "short")}
    _finish(writer, shapes, edit)


def _write_projector(path, kind, width):
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(kind)
    writer.add_vision_use_gelu(True)
    writer.add_vision_projection_dim(width)
    writer.add_vision_image_size(8 * _PATCH)
    writer.add_vision_patch_size(_PATCH)
    writer.add_vision_embedding_length(_EYE)
    writer.add_vision_feed_forward_length(2 * _EYE)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(2)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    patch, square = (_EYE, 3, _PATCH, _PATCH), (_EYE, _EYE)
    block = {"ln1": (_EYE,), "ln2": (_EYE,), "attn_out": square} | _feed_forward(_EYE)
    if kind == "gemma4v":
        block |= {"attn_q": square, "attn_k": square, "attn_v": square}
        shapes = {"v.position_embd": (2, 2048, _EYE), "mm.input_projection": (width, _EYE)}
    else:
        block |= {"attn_qkv": (3 * _EYE, _EYE), "attn_qkv.bias": (3 * _EYE,)}
        shapes = {
            "v.patch_embd.weight.1": patch,
            "v.patch_embd.bias": (_EYE,),
            "v.position_embd": (64, _EYE),
            "mm.0": (_EYE, 4 * _EYE),
            "mm.0.bias": (_EYE,),
            "mm.2": (width, _EYE),
            "mm.2.bias": (width,),
        }
    shapes |= {"v.patch_embd": patch} | {f"v.blk.0.{name}": s for name, s in block.items()}
    _finish(writer, shapes)


def _finish(writer, shapes, edit=None):
    random = np.random.default_rng(0)
    tensors = {name: _values(random, name, shape) for name, shape in shapes.items()}
    if edit:
        edit(writer, tensors)
    for name, values in tensors.items():
        suffix = "" if name.endswith((".bias", ".weight.1", "ssm_a", "ssm_d")) else ".weight"
        writer.add_tensor(name + suffix, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _values(random, name, shape):
    values = random.standard_normal(shape, np.float32)
    if name.endswith(("norm", "ln1", "ln2", "rope_freqs")):
        return np.ones(shape)
    if name.startswith("rope_factors"):
        return np.full(shape, 4 if name.endswith("long") else 1)
    if name.endswith("ssm_a"):
        return -0.02 * np.abs(values)  # forgets slowly
    if name == "output":
        values[-2:] = 0
    if name.endswith(".bias") or name == "token_embd":
        return values * 0.1
    return values * (2 if name.endswith("attn_q") else 1) / np.sqrt(shape[-1])


def _describe(writer, architecture, width, layers):
    head = width // _HEADS
    writer.add_context_length(4096)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_layer_norm_rms_eps(1e-5)
    attends = architecture != "mamba"
    writer.add_feed_forward_length(2 * width * attends)
    writer.add_head_count(_HEADS * attends)
    if attends:
        writer.add_head_count_kv(1 if architecture == "deepseek2" else _KV_HEADS)
        writer.add_rope_dimension_count(head)
    if architecture == "gpt-oss":
        writer.add_sliding_window(WINDOW)
        writer.add_expert_count(_EXPERTS)
        # With all in use, no near tie between experts can tip a reply.
        writer.add_expert_used_count(_EXPERTS)
        writer.add_expert_feed_forward_length(width)
    if architecture == "gemma4":
        writer.add_sliding_window(WINDOW)
        writer.add_sliding_window_pattern([True, False] * (layers // 2))
        writer.add_shared_kv_layers(2)
        writer.add_embedding_length_per_layer_input(_PER_LAYER)
        writer.add_key_length_swa(head)
        writer.add_value_length_swa(head)
    if architecture == "llama4":  # chunked attention, and no layer that has experts
        writer.add_expert_count(_EXPERTS)
        writer.add_expert_used_count(1)
        writer.add_expert_feed_forward_length(width)
        writer.add_interleave_moe_layer_step(0)
    if architecture == "phi3":
        writer.add_rope_scaling_orig_ctx_len(2048)
    if architecture == "deepseek2":
        writer.add_leading_dense_block_count(layers)
        writer.add_expert_feed_forward_length(width)
        writer.add_expert_shared_count(0)
        writer.add_q_lora_rank(0)
        writer.add_kv_lora_rank(_LATENT)
        writer.add_key_length(_LATENT + head)
        writer.add_value_length(_LATENT)
        writer.add_key_length_mla(2 * head)
        writer.add_value_length_mla(head)
    if architecture in ("mamba", "qwen35"):
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_state_size(_STATE)
        writer.add_ssm_time_step_rank(_HEADS)
        writer.add_ssm_inner_size(2 * width if architecture == "mamba" else _HEADS * _STATE)
    if architecture == "qwen35":
        writer.add_ssm_group_count(_HEADS)
        writer.add_full_attention_interval(2)
        writer.add_rope_dimension_sections([head // 4, head // 8, head // 8, 0])


def add_vocabulary(writer):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*bytes_to_unicode().values(), "th", "<|start|>", "<|stop|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * 257 + [gguf.TokenType.CONTROL] * 2)
    writer.add_token_merges(["t h"])
    writer.add_bos_token_id(VOCABULARY - 2)
    writer.add_eos_token_id(VOCABULARY - 1)
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)


def _attention(width):
    keys = (width // _HEADS * _KV_HEADS, width)
    return {"attn_q": (width, width), "attn_k": keys, "attn_v": keys, "attn_output": (width, width)}


def _feed_forward(width):
    up = (2 * width, width)
    return {"ffn_gate": up, "ffn_up": up, "ffn_down": up[::-1]}


def _llama(width, _):
    return _attention(width) | {"ffn_norm": (width,)} | _feed_forward(width)


def _gpt_oss(width, _):
    shapes = _attention(width) | {
        "attn_output.bias": (width,),
        "attn_sinks": (_HEADS,),
        "post_attention_norm": (width,),
        "ffn_gate_inp": (_EXPERTS, width),
        "ffn_gate_inp.bias": (_EXPERTS,),
    }
    for part in ("gate", "up", "down"):
        shapes[f"ffn_{part}_exps"] = (_EXPERTS, width, width)
        shapes[f"ffn_{part}_exps.bias"] = (_EXPERTS, width)
    return shapes


def _mamba(width, _):
    inner = 2 * width
    return {
        "ssm_in": (2 * inner, width),
        "ssm_conv1d": (inner, 4),
        "ssm_conv1d.bias": (inner,),
        "ssm_x": (_HEADS + 2 * _STATE, inner),
        "ssm_dt": (inner, _HEADS),
        "ssm_dt.bias": (inner,),
        "ssm_a": (inner, _STATE),
        "ssm_d": (inner,),
        "ssm_out": (width, inner),
    }


def _qwen35(width, layer):
    head, inner = width // _HEADS, _HEADS * _STATE
    shapes = {"post_attention_norm": (width,)} | _feed_forward(width)
    if layer % 2:
        gated = {"attn_q": (2 * width, width), "attn_q_norm": (head,), "attn_k_norm": (head,)}
        return shapes | _attention(width) | gated
    return shapes | {
        "attn_qkv": (3 * inner, width),
        "attn_gate": (inner, width),
        "ssm_conv1d": (3 * inner, 4),
        "ssm_dt.bias": (_HEADS,),
        "ssm_a": (_HEADS,),
        "ssm_beta": (_HEADS, width),
        "ssm_alpha": (_HEADS, width),
        "ssm_norm": (_STATE,),
        "ssm_out": (width, inner),
    }


def _gemma4(width, layer):
    norms = ("post_attention_norm", "post_ffw_norm", "post_norm")
    return (
        _llama(width, layer)
        | dict.fromkeys(norms, (width,))
        | dict.fromkeys(("attn_q_norm", "attn_k_norm"), (width // _HEADS,))
        | {"inp_gate": (_PER_LAYER, width), "proj": (width, _PER_LAYER)}
    )


def _deepseek2(width, _):
    head = width // _HEADS
    return _feed_forward(width) | {
        "ffn_norm": (width,),
        "attn_q": (2 * width, width),
        "attn_kv_a_mqa": (_LATENT + head, width),
        "attn_kv_a_norm": (_LATENT,),
        "attn_k_b": (_HEADS, _LATENT, head),
        "attn_v_b": (_HEADS, head, _LATENT),
        "attn_output": (width, width),
    }


def _phi3(width, _):
    return _attention(width) | {
        "ffn_norm": (width,),
        "ffn_up": (4 * width, width),
        "ffn_down": (width, 2 * width),
    }


def _eagle3(width, layer):
    shapes = _llama(width, layer) | {"attn_norm_2": (width,)}
    return shapes | {f"attn_{part}": (shapes[f"attn_{part}"][0], 2 * width) for part in "qkv"}


_LAYERS = {
    "eagle3": _eagle3,
    "llama": _llama,
    "gpt-oss": _gpt_oss,
    "mamba": _mamba,
    "qwen35": _qwen35,
    "gemma4": _gemma4,
    "deepseek2": _deepseek2,
    "phi3": _phi3,
    "llama4": _llama,
}
