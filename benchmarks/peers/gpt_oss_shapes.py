"""Writes a 12 GB GGUF with gpt-oss-20b's shapes, tensor types and marker ids, and random weights.

It costs what the real model costs to load, hold and run, and says nothing that makes sense.
Its ordinary tokens are SmolLM3's, with fillers up to gpt-oss's vocabulary size.
"""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

WIDTH, HEADS, KV_HEADS, HEAD, EXPERTS, VOCABULARY = 2880, 64, 8, 64, 32, 201088
LAYERS = 24
MARKERS = {
    199998: "<|startoftext|>",
    199999: "<|endoftext|>",
    200002: "<|return|>",
    200003: "<|constrain|>",
    200005: "<|channel|>",
    200006: "<|start|>",
    200007: "<|end|>",
    200008: "<|message|>",
    200012: "<|call|>",
}
Tensors = dict[str, tuple[tuple[int, ...], gguf.GGMLQuantizationType]]
F32, Q8, MXFP4 = (gguf.GGMLQuantizationType[name] for name in ("F32", "Q8_0", "MXFP4"))
random = np.random.default_rng(0)


def tensors(layers: int) -> Tensors:
    queries, keys = HEADS * HEAD, KV_HEADS * HEAD
    block: Tensors = {
        "attn_norm.weight": ((WIDTH,), F32),
        "post_attention_norm.weight": ((WIDTH,), F32),
        "attn_sinks.weight": ((HEADS,), F32),
    }
    matrices = {
        "attn_q": ((queries, WIDTH), Q8),
        "attn_k": ((keys, WIDTH), Q8),
        "attn_v": ((keys, WIDTH), Q8),
        "attn_output": ((WIDTH, queries), Q8),
        "ffn_gate_inp": ((EXPERTS, WIDTH), F32),
    } | {f"ffn_{part}_exps": ((EXPERTS, WIDTH, WIDTH), MXFP4) for part in ("gate", "up", "down")}
    for name, (shape, kind) in matrices.items():
        block |= {f"{name}.weight": (shape, kind), f"{name}.bias": (shape[:-1], F32)}
    return {
        "token_embd.weight": ((VOCABULARY, WIDTH), Q8),
        "output_norm.weight": ((WIDTH,), F32),
        "output.weight": ((VOCABULARY, WIDTH), Q8),
    } | {f"blk.{i}.{name}": value for i in range(layers) for name, value in block.items()}


def values(name: str, shape: tuple[int, ...], kind: gguf.GGMLQuantizationType) -> NDArray[Any]:
    if kind == F32:
        noise = random.standard_normal(shape, np.float32) * 0.02
        return np.ones(shape, np.float32) if "norm" in name else noise
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.frombuffer(bytearray(random.bytes(int(np.prod(shape)) // 32 * size)), np.uint8)
    blocks = blocks.reshape(-1, size)
    if kind == MXFP4:
        blocks[:, 0] = 118
    else:
        scale = 0.05 if name == "token_embd.weight" else 0.00025
        blocks[:, :2] = np.frombuffer(np.float16(scale).tobytes(), np.uint8)
    rows = blocks.reshape(*shape[:-1], -1)
    if name == "output.weight":
        rows[min(MARKERS) :] = 0  # so that a reply runs to its token limit
    return rows


def add_vocabulary(writer: gguf.GGUFWriter) -> None:
    path = hf_hub_download("HuggingFaceTB/SmolLM3-3B", "tokenizer.json")
    model = json.loads(Path(path).read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    tokens += [MARKERS.get(i, f"Ġfiller{i}") for i in range(len(tokens), VOCABULARY)]
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-4o")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [kinds.CONTROL if i in MARKERS else kinds.NORMAL for i in range(VOCABULARY)]
    )
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(199998)
    writer.add_eos_token_id(200002)
    writer.add_add_bos_token(False)


def write(out: Path, template: Path) -> None:
    writer = gguf.GGUFWriter(out, "gpt-oss")
    writer.add_block_count(LAYERS)
    writer.add_context_length(131072)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_expert_feed_forward_length(WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(4)
    writer.add_sliding_window(128)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(150000)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(32)
    writer.add_rope_scaling_orig_ctx_len(4096)
    writer.add_chat_template(template.read_text())
    add_vocabulary(writer)
    plan = tensors(LAYERS)
    for name, (shape, kind) in plan.items():
        block, size = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(
            name, shape, np.dtype(np.float32), int(np.prod(shape)) // block * size, kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, (shape, kind) in plan.items():
        writer.write_tensor_data(values(name, shape, kind))
    writer.close()
