"""Reading a GGUF: first without its weights, to measure it, and then onto the devices."""

import ctypes
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llama_cpp

from runner.engines.llamacpp import native
from runner.engines.llamacpp.footprint import CACHE_KEYS, Footprint, Layer, cache_costs
from runner.engines.llamacpp.offload import Placement
from runner.errors import RunnerError

_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
_LAYER = re.compile(r"blk\.(\d+)\.(\w*)")
POOLING = {
    kind: getattr(llama_cpp, f"LLAMA_POOLING_TYPE_{kind.upper()}")
    for kind in ("mean", "cls", "last", "rank")
}


@contextmanager
def inspected(path: Path) -> Iterator[int]:
    """Nothing large is allocated, so a failure here is the file's fault and not the memory's."""
    params = llama_cpp.llama_model_default_params()
    params.no_alloc, params.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
    try:
        model = _read(path, params, ())
    except native.LoadError as error:
        raise RunnerError(
            f"llama.cpp cannot load {path} ({error}): download or convert it again"
        ) from None
    try:
        yield model
    finally:
        llama_cpp.llama_model_free(model)


def measure(path: Path, pooled: bool = False) -> Footprint:
    with inspected(path) as model:
        architecture = metadata(model, "general.architecture")
        size = footprint(path, model, pooled or _is_embedding_model(path, model, architecture))
    if size.mtp_per_token and not size.layers[0].dense:
        raise RunnerError(f"{path} is an MTP head: give it to --draft, beside its model")
    return size


def footprint(path: Path, model: int, embedding: bool = False) -> Footprint:
    architecture = metadata(model, "general.architecture")
    count, window = llama_cpp.llama_model_n_layer(model), llama_cpp.llama_model_n_swa(model)
    sizes: dict[str, int] = {}
    keys: dict[str, list[int]] = {}
    for part in _parts(path, model):
        tensors, numbers = native.read_header(part, (f"{architecture}.{k}" for k in CACHE_KEYS))
        sizes |= tensors
        keys |= {key.removeprefix(f"{architecture}."): value for key, value in numbers.items()}
    layers, names = _layers(sizes)
    costs = (0, 0) if embedding else cache_costs(architecture, keys, [*names[:count]], window)
    output = sizes.get("output.weight")
    outside = sum(sizes.values()) - sum(map(sum, layers)) - (output or 0)
    tied = output is None
    output = output or sizes.get("token_embd.weight", 0)
    mtp = [layer for layer in names[count:] if "nextn" in layer]
    return Footprint(
        *(layers, outside, output, *costs),
        llama_cpp.llama_model_n_ctx_train(model),
        embedding,
        tied,
        resizable="rope_factors_long.weight" not in sizes,
        mtp_per_token=max(1, cache_costs(architecture, keys, [*mtp], 0)[0]) if mtp else 0,
        has_embeddings="token_embd.weight" in sizes,
    )


def read_weights(
    path: Path,
    devices: Sequence[int],
    placement: Placement,
    mapped: bool,
    progress: Callable[[float], None] | None = None,
    mtp: bool = False,
) -> int:
    """Raises LoadError. `devices` matches `placement.layers`."""
    used = [(device, n) for device, n in zip(devices, placement.layers, strict=True) if n]
    params = llama_cpp.llama_model_default_params()
    params.load_mtp = mtp
    params.n_gpu_layers = sum(placement.layers)
    if used:
        params.tensor_split = (ctypes.c_float * llama_cpp.llama_max_devices())(
            *(n for _, n in used)
        )
    if not mapped:
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    if progress:
        params.progress_callback = llama_cpp.llama_progress_callback(
            lambda fraction, _: progress(fraction) or True
        )

    on_host = [rf"^blk\.{layer}{_EXPERTS}" for layer in range(placement.cpu_moe)]
    if placement.output_on_host:
        on_host.append(r"^(output|token_embd)\.weight$")
    overrides = (native.BufferOverride * (len(on_host) + 1))(
        *[native.BufferOverride(name.encode(), native.cpu_buffer_type()) for name in on_host]
    )
    params.tensor_buft_overrides = ctypes.addressof(overrides)
    # With nothing offloaded, a GPU of this machine still speeds up prefill.
    return _read(
        path,
        params,
        [device for device, _ in used] or (() if placement.output_on_host else devices),
    )


def _read(path: Path, params: Any, devices: Sequence[int]) -> int:
    handles = (ctypes.c_void_p * (len(devices) + 1))(*devices)
    params.devices = ctypes.addressof(handles)
    model: int | None = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise native.LoadError(native.last_failure())
    return model


def _parts(path: Path, model: int) -> list[Path]:
    count = int(metadata(model, "split.count") or 1)
    if count <= 1:
        return [path]
    stem = path.name.removesuffix(f"-00001-of-{count:05}.gguf")
    return [path.with_name(f"{stem}-{n:05}-of-{count:05}.gguf") for n in range(1, count + 1)]


def _is_embedding_model(path: Path, model: int, architecture: str) -> bool:
    if architecture == "eagle3":
        raise RunnerError(f"{path} is an EAGLE-3 head: give it to --draft, beside its model")
    if metadata(model, f"{architecture}.pooling_type") in map(str, POOLING.values()):
        return True
    if (
        metadata(model, f"{architecture}.attention.causal") == "false"
        or llama_cpp.llama_model_has_encoder(model)
        or llama_cpp.llama_model_is_diffusion(model)
    ):
        raise RunnerError(
            f"{path} ({architecture}) neither continues text nor pools embeddings: name a chat "
            "model, or give this one a card that states its `pooling`"
        )
    return False


def metadata(model: int, key: str) -> str:
    value = ctypes.create_string_buffer(128)
    llama_cpp.llama_model_meta_val_str(model, key.encode(), value, len(value))
    return value.value.decode(errors="replace")


def _layers(sizes: dict[str, int]) -> tuple[tuple[Layer, ...], list[set[str]]]:
    """Each layer's bytes, and the names of its tensors."""
    dense: Counter[int] = Counter()
    experts: Counter[int] = Counter()
    names: defaultdict[int, set[str]] = defaultdict(set)
    for name, size in sizes.items():
        if found := _LAYER.match(name):
            (experts if re.search(_EXPERTS, name) else dense)[int(found[1])] += size
            names[int(found[1])].add(found[2])
    indexes = range(max(dense, default=0) + 1)
    return tuple(Layer(dense[i], experts[i]) for i in indexes), [names[i] for i in indexes]
