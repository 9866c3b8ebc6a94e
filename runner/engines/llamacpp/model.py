"""Reading a GGUF: first without its weights, to measure it, and then onto the devices."""

import ctypes
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp

from runner.engines.llamacpp import native, pages
from runner.engines.llamacpp.context import Context
from runner.engines.llamacpp.footprint import Footprint, Layer
from runner.engines.llamacpp.offload import Placement
from runner.errors import RunnerError

_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
_LAYER = re.compile(r"blk\.(\d+)\.")
_CACHE_SIZE = re.compile(r": size = *([\d.]+) MiB \( *(\d+) cells")
_TRIAL_CELLS, _TRIAL_SEQUENCES = 1 << 17, 8
_POOLED = tuple(
    str(getattr(llama_cpp, f"LLAMA_POOLING_TYPE_{kind}")) for kind in ("MEAN", "CLS", "LAST")
)


def measure(path: Path) -> Footprint:
    """Nothing large is allocated, so a failure here is the file's fault and not the memory's."""
    params = llama_cpp.llama_model_default_params()
    params.no_alloc, params.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
    try:
        model = _read(path, params, ())
        try:
            embedding = _is_embedding_model(path, model)
            costs = (0, 0) if embedding else _cache_costs(model)
            parts = _parts(path, model)
            trained_context = llama_cpp.llama_model_n_ctx_train(model)
        finally:
            llama_cpp.llama_model_free(model)
    except native.LoadError as error:
        raise RunnerError(
            f"llama.cpp cannot load {path} ({error}): download or convert it again"
        ) from None

    sizes: dict[str, int] = {}
    for part in parts:
        sizes |= native.tensor_sizes(os.fsencode(part))
    layers = _layers(sizes)
    output = sizes.get("output.weight")
    outside = sum(sizes.values()) - sum(map(sum, layers)) - (output or 0)
    tied = output is None
    output = output or sizes.get("token_embd.weight", 0)
    return Footprint(layers, outside, output, *costs, trained_context, embedding, tied)


def read_weights(
    path: Path, devices: Sequence[int], placement: Placement, split: bool, roomy: bool
) -> int:
    """Raises LoadError. `devices` matches `placement.layers`.

    A mapped file cannot have huge pages, but it can be paged out. So only a `roomy` host reads it.
    """
    huge = roomy and not devices and pages.has_huge_pages()
    used = [(device, n) for device, n in zip(devices, placement.layers, strict=True) if n]
    params = llama_cpp.llama_model_default_params()
    params.n_gpu_layers = sum(placement.layers)
    if used:
        params.tensor_split = (ctypes.c_float * llama_cpp.llama_max_devices())(
            *(n for _, n in used)
        )
    if huge or split:  # mapping would read the shards' layers into this process too
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE

    on_host = [rf"^blk\.{layer}{_EXPERTS}" for layer in range(placement.cpu_moe)]
    if placement.output_on_host:
        on_host.append(r"^(output|token_embd)\.weight$")
    overrides = (native.BufferOverride * (len(on_host) + 1))(
        *[native.BufferOverride(name.encode(), native.cpu_buffer_type()) for name in on_host]
    )
    params.tensor_buft_overrides = ctypes.addressof(overrides)
    # With nothing offloaded, a GPU still speeds up prefill.
    model = _read(path, params, [device for device, _ in used] or (() if split else devices))
    for address, size in native.weight_buffers(model) if huge else ():
        pages.make_huge(address, size)
    return model


def _read(path: Path, params: Any, devices: Sequence[int]) -> int:
    handles = (ctypes.c_void_p * (len(devices) + 1))(*devices)
    params.devices = ctypes.addressof(handles)
    model: int | None = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise native.LoadError(native.last_failure())
    return model


def _parts(path: Path, model: int) -> list[Path]:
    count = int(_metadata(model, "split.count") or 1)
    if count <= 1:
        return [path]
    stem = path.name.removesuffix(f"-00001-of-{count:05}.gguf")
    return [path.with_name(f"{stem}-{n:05}-of-{count:05}.gguf") for n in range(1, count + 1)]


def _is_embedding_model(path: Path, model: int) -> bool:
    architecture = _metadata(model, "general.architecture")
    if _metadata(model, f"{architecture}.pooling_type") in _POOLED:
        return True
    if (
        _metadata(model, f"{architecture}.attention.causal") == "false"
        or llama_cpp.llama_model_has_encoder(model)
        or llama_cpp.llama_model_is_diffusion(model)
    ):
        raise RunnerError(
            f"{path} ({architecture}) neither continues text nor pools embeddings: name a chat "
            "model, or an embedding model whose GGUF states its pooling"
        )
    return False


def _metadata(model: int, key: str) -> str:
    value = ctypes.create_string_buffer(128)
    llama_cpp.llama_model_meta_val_str(model, key.encode(), value, len(value))
    return value.value.decode(errors="replace")


def _cache_costs(model: int) -> tuple[int, int]:
    """Bytes for each token and for each sequence.

    Only llama.cpp knows every architecture's cache, and only its log tells the size.
    """
    with native.transcript() as lines:
        Context(model, _TRIAL_CELLS, _TRIAL_SEQUENCES, threads=1).close()
    per_token = per_sequence = 0
    for found in filter(None, map(_CACHE_SIZE.search, lines)):
        size = max(float(found[1]), 0.01) * (1 << 20)
        if int(found[2]) > _TRIAL_CELLS * 3 // 4:
            per_token += int(size / int(found[2]))
        else:
            per_sequence += math.ceil(size / _TRIAL_SEQUENCES)
    return per_token, per_sequence


def _layers(sizes: dict[str, int]) -> tuple[Layer, ...]:
    dense: Counter[int] = Counter()
    experts: Counter[int] = Counter()
    for name, size in sizes.items():
        if found := _LAYER.match(name):
            (experts if re.search(_EXPERTS, name) else dense)[int(found[1])] += size
    return tuple(Layer(dense[i], experts[i]) for i in range(max(dense, default=0) + 1))
