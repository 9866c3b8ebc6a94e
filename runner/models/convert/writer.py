"""Writes an unquantized GGUF, holding only a few rows of one tensor in memory at a time."""

import errno
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from runner.errors import RunnerError
from runner.models.convert import Unconvertible, architecture_of
from runner.models.folder import Json, ModelFolder
from runner.models.headers import Tensor
from runner.models.progress import Progress, format_size

Array = NDArray[Any]
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # numpy lacks bfloat16
_ALWAYS_F32 = ("position_embd.weight", "token_types.weight", "patch_embd.weight")
_MODULES = {"clip": "projector", "bert": "bert"}
_CHUNK_VALUES = 2**22


class Weight(NamedTuple):
    name: str  # llama.cpp's
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[Array], Array]  # the rows with these numbers, as they are stored


def renamed(tensors: Mapping[str, Tensor], architecture: str, layers: int) -> Iterator[Weight]:
    by_name = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(by_name[architecture], layers)
    for name, tensor in tensors.items():
        if tensor.dtype not in _STORAGE:
            raise Unconvertible(f"its weights are already quantized ({name} is {tensor.dtype})")
        if not (known := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise Unconvertible(f"llama.cpp has no place for its tensor {name}")
        yield Weight(known, tensor.shape, tensor.dtype, partial(_read_rows, tensor))


def write_shape(config: Json, writer: gguf.GGUFWriter) -> None:
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])


def plan(folder: ModelFolder, projector: bool = False) -> tuple[gguf.GGUFWriter, Iterator[Weight]]:
    """A writer with all of the metadata, and the weights, which are not read until iterated."""
    name = "clip" if projector else architecture_of(folder)
    architecture = import_module(f"runner.models.convert.{_MODULES.get(name, 'llama')}")
    if folder.is_quantized:
        raise Unconvertible("its weights are already quantized")
    writer = gguf.GGUFWriter(None, name)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    with _bad_settings_reported(folder):
        architecture.write_metadata(folder, writer)
    return writer, architecture.weights(folder)


def write(
    folder: ModelFolder,
    dtype: str | None,
    target: Path,
    progress: Progress,
    projector: bool = False,
    spare: int = 0,
) -> None:
    """With no `dtype`, each matrix keeps its own, so that nothing is lost before quantizing.

    The disk must have room for `spare` more bytes.
    """
    writer, planned = plan(folder, projector)
    if dtype:
        writer.add_file_type(file_type(dtype))
    with _bad_settings_reported(folder):
        weights = [(weight, _dtype(weight, dtype)) for weight in planned]
    done = total = 0
    for weight, stored in weights:
        size = math.prod(weight.shape) * np.dtype(_STORAGE[stored]).itemsize
        writer.add_tensor_info(weight.name, weight.shape, np.dtype("f"), size, TensorType[stored])
        total += size
    if shutil.disk_usage(target.parent).free < total + spare:
        raise OSError(errno.ENOSPC, f"No space for {format_size(total + spare)}")
    with closing(writer):
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    # The library's writer would want each tensor whole.
    with target.open("ab") as file, _bad_settings_reported(folder):
        writer.write_padding(file, file.tell())
        for weight, stored in weights:
            for chunk in _chunks(weight, stored):
                done += file.write(chunk.data)
                progress(done, total, "converting")
            writer.write_padding(file, file.tell())


def file_type(quant: str) -> gguf.LlamaFileType:
    return gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"]


def _dtype(weight: Weight, wanted: str | None) -> str:
    return (
        "F32"
        if len(weight.shape) == 1 or weight.name.endswith(_ALWAYS_F32)
        else wanted or weight.dtype
    )


def _read_rows(tensor: Tensor, rows: Array) -> Array:
    stored = np.memmap(tensor.path, _STORAGE[tensor.dtype], "r", tensor.start, tensor.shape)
    return np.asarray(stored[rows])


def _chunks(weight: Weight, dtype: str) -> Iterator[Array]:
    step = max(1, _CHUNK_VALUES // math.prod(weight.shape[1:]))
    for start in range(0, weight.shape[0], step):
        rows = weight.read(np.arange(start, min(start + step, weight.shape[0])))
        yield rows if dtype == weight.dtype else _cast(weight, rows, dtype)


def _cast(weight: Weight, rows: Array, dtype: str) -> Array:
    if weight.dtype == "BF16":  # the upper half of a float32
        rows = (rows.astype(np.uint32) << 16).view(np.float32)
    try:
        with np.errstate(over="raise"):
            return gguf.quantize(rows.astype(np.float32, copy=False), TensorType[dtype])
    except FloatingPointError as error:
        raise Unconvertible(f"{weight.name} overflows {dtype} (:BF16 would hold it)") from error


@contextmanager
def _bad_settings_reported(folder: ModelFolder) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise RunnerError(f"{folder.path} lacks the setting {error}: download it again") from error
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise RunnerError(
            f"{folder.path} has settings that do not suit its weights ({error}): download it again"
        ) from error
