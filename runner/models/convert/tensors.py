"""The weights that a conversion writes, each read only when its turn comes."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from runner.models.convert import Unconvertible
from runner.models.folder import Tensor

Array = NDArray[np.float32]
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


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
