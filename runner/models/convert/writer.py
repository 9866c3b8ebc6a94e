"""Writes one GGUF, holding a single tensor in memory at a time."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from runner.errors import RunnerError
from runner.models.convert import Unconvertible, architecture_of
from runner.models.folder import ModelFolder
from runner.models.headers import Tensor

QUANTS = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
Array = NDArray[np.float32]
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_ALWAYS_F32 = ("position_embd.weight", "token_types.weight")
_VOCABULARY = ("token_embd.weight", "output.weight")


class Weight(NamedTuple):
    name: str  # llama.cpp's
    shape: tuple[int, ...]
    load: Callable[[], Array]


def renamed(
    tensors: Mapping[str, Tensor], architecture: gguf.MODEL_ARCH, layers: int
) -> Iterator[Weight]:
    names = gguf.get_tensor_name_map(architecture, layers)
    for name, tensor in tensors.items():
        if tensor.dtype not in _STORAGE:
            raise Unconvertible(f"its weights are already quantized ({name} is {tensor.dtype})")
        if not (known := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise Unconvertible(f"llama.cpp has no place for its tensor {name}")
        yield Weight(known, tensor.shape, partial(_load, tensor))


def _load(tensor: Tensor) -> Array:
    stored = np.memmap(tensor.path, _STORAGE[tensor.dtype], "r", tensor.start, tensor.shape)
    if tensor.dtype == "BF16":  # numpy lacks it; it is the upper half of a float32
        wide = np.array(stored, np.uint32)
        wide <<= 16
        return wide.view(np.float32)
    return np.array(stored, np.float32)


def plan(path: Path, quant: str) -> tuple[gguf.GGUFWriter, Iterator[Weight]]:
    """A writer with all of the metadata, and the weights, which are not read until iterated."""
    folder = ModelFolder(path)
    name = architecture_of(folder)
    architecture = import_module(f"runner.models.convert.{name}")
    if folder.config.get("quantization") or folder.config.get("quantization_config"):
        raise Unconvertible("its weights are already quantized")
    if quant not in QUANTS:
        raise Unconvertible(f"{quant} cannot be made here, only {', '.join(QUANTS)}")
    writer = gguf.GGUFWriter(None, name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    with _bad_settings_reported(path):
        architecture.write_metadata(folder, writer)
        writer.add_embedding_length(folder.config["hidden_size"])
        writer.add_block_count(folder.config["num_hidden_layers"])
        writer.add_feed_forward_length(folder.config["intermediate_size"])
        writer.add_head_count(folder.config["num_attention_heads"])
    return writer, architecture.weights(folder)


def write(path: Path, quant: str, target: Path) -> None:
    writer, planned = plan(path, quant)
    with _bad_settings_reported(path):
        weights = [(weight, _kind(weight, Kind[quant])) for weight in planned]
    for weight, kind in weights:
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(weight.shape) // block * block_bytes
        writer.add_tensor_info(weight.name, weight.shape, np.dtype(np.float32), size, kind)
    try:
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with _bad_settings_reported(path):
            for weight, kind in weights:
                writer.write_tensor_data(_encode(weight, kind))
    finally:
        writer.close()
    with target.open("rb") as file:
        os.fsync(file.fileno())


def _kind(weight: Weight, wanted: Kind) -> Kind:
    if len(weight.shape) == 1 or weight.name in _ALWAYS_F32:
        return Kind.F32
    block = gguf.GGML_QUANT_SIZES[wanted][0]
    if weight.shape[-1] % block:
        return Kind.F16
    # Rounding the vocabulary's matrices to 4 or 5 bits costs far more quality than it saves space.
    return Kind.Q8_0 if block > 1 and weight.name in _VOCABULARY else wanted


def _encode(weight: Weight, kind: Kind) -> NDArray[Any]:
    try:
        with np.errstate(over="raise"):
            return gguf.quantize(weight.load(), kind)
    except FloatingPointError as error:
        raise Unconvertible(f"{weight.name} overflows {kind.name} (:BF16 would hold it)") from error


@contextmanager
def _bad_settings_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise RunnerError(f"{path} lacks the setting {error}: download it again") from error
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise RunnerError(
            f"{path} has settings that do not suit its weights ({error}): download it again"
        ) from error
