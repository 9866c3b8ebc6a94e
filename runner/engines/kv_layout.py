"""The layout in which every engine exports and imports a sequence. See docs/kv-layout.md.

Keys and values are [tokens, heads, dim]. Keys are stored after RoPE, in Hugging Face's order.
What only one engine can read has that engine's name in front, so the other refuses it.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import LayoutError, Tensors

VERSION = 1

FLOAT16, FLOAT32, INT32 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.int32)
BFLOAT16 = np.dtype(np.uint16)  # numpy has no such type, so these are its bits
# With all of its exponent's bits set, a float is infinite or NaN.
_EXPONENTS: dict[np.dtype[Any], int] = {FLOAT16: 0x7C00, BFLOAT16: 0x7F80, FLOAT32: 0x7F80_0000}

Attention = Literal["full", "window"]
Part = Literal["keys", "values"]


class Spec(NamedTuple):
    """A tensor as an engine holds it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def name(attention: Attention, layer: int, part: Part) -> str:
    """`layer` counts only the layers that have this kind of attention, and a cache of their own."""
    return f"{attention}.{layer}.{part}"


def window_tokens(window: int, length: int) -> int:
    """How many tokens a checkpoint has: those that the next one attends to, besides itself."""
    return min(window - 1, length)


def conform(tensors: Tensors, specs: Mapping[str, Spec]) -> Tensors:
    """The tensors in the order and the types of `specs`. Raises LayoutError."""
    if missing := specs.keys() - tensors.keys():
        raise LayoutError(f"the tensor {min(missing)!r} is missing")
    if unknown := tensors.keys() - specs.keys():
        raise LayoutError(f"this model has no tensor {min(unknown)[:80]!r}")
    return {key: _conform(key, tensors[key], spec) for key, spec in specs.items()}


def _conform(key: str, tensor: NDArray[Any], spec: Spec) -> NDArray[Any]:
    if tensor.shape != spec.shape:
        raise LayoutError(f"{key} has the shape {tensor.shape}, and this model's is {spec.shape}")
    if tensor.dtype != spec.dtype:
        if not (tensor.dtype in _EXPONENTS and spec.dtype in _EXPONENTS):
            raise LayoutError(f"{key} has the type {tensor.dtype}")
        tensor = _convert(tensor, spec.dtype)
    # One such number would spread, through masked attention, to the other sequences of a batch.
    if exponent := _EXPONENTS.get(spec.dtype):
        bits = tensor.view(f"u{tensor.itemsize}")
        if (bits & exponent).max(initial=0) == exponent:
            raise LayoutError(f"{key} has numbers that are NaN, or too large for this engine")
    return tensor


def _convert(tensor: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if tensor.dtype == BFLOAT16:
        tensor = (tensor.astype(np.uint32) << 16).view(FLOAT32)
    if dtype != BFLOAT16:
        with np.errstate(over="ignore", invalid="ignore"):
            return tensor.astype(dtype, copy=False)
    bits = tensor.astype(FLOAT32, copy=False).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to the nearest, and ties to even
    return np.where(np.isnan(tensor), bits >> 16 | 0x40, rounded).astype(BFLOAT16)
