"""Whether two workers computed the same for the probe's prompt."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.engines import kv_layout
from runner.engines.interface import LayoutError, Logprobs, Tensors
from runner.scheduler.tiers.blocks import Block

# Of a tensor's norm. Four-bit weights give up to 0.4, and unrelated ones 1.4.
_MAX_TENSOR_ERROR = 0.6
_MAX_ANGLE = 0.01  # radians, besides what rounding explains
_COMPARED_TOKENS = 32
_FIRST_KEYS = {kv_layout.name("full", 0, "keys"), kv_layout.name("window", 0, "keys")}


def state_mismatch(own: Sequence[Block], theirs: Sequence[Block], tokens: Sequence[int]) -> str:
    """How two states of `tokens` differ by more than quantization explains, or empty."""
    forms = [[(b.start, b.end, b.tensors.keys()) for b in blocks] for blocks in (own, theirs)]
    if forms[0] != forms[1]:
        return "its cache has other tensors"
    for ours, other in zip(own, theirs, strict=True):
        try:
            expected, found = _floats(ours.tensors, ours), _floats(other.tensors, ours)
        except LayoutError as error:
            return str(error)
        for name, wanted in expected.items():
            if name in _FIRST_KEYS and _rope_differs(wanted, found[name], tokens[: ours.end]):
                return "its keys are rotated by another RoPE"
        for name, wanted in expected.items():
            error_share = np.linalg.norm(found[name] - wanted) / (np.linalg.norm(wanted) + 1e-6)
            if error_share > _MAX_TENSOR_ERROR:
                return f"its {name} differ by {error_share:.0%}"
    return ""


def _floats(tensors: Tensors, like: Block) -> Tensors:
    """Those that hold numbers, as float32. An engine's opaque state is left to the KL."""
    specs = {
        name: kv_layout.Spec(tensor.shape, kv_layout.FLOAT32)
        for name, tensor in like.tensors.items()
        if tensor.dtype in (kv_layout.FLOAT16, kv_layout.BFLOAT16, kv_layout.FLOAT32)
    }
    return kv_layout.conform({name: tensors[name] for name in specs}, specs)


def _rope_differs(own: NDArray[Any], theirs: NDArray[Any], tokens: Sequence[int]) -> bool:
    """Long-context scaling changes only slow rotations, which a short prompt's KL would miss.

    In a model's first layer, one token's keys at two positions differ by the rotation alone. That
    gives each angle precisely, whatever the weights' quantization.
    """
    held = list(tokens[len(tokens) - len(own) :])
    if not held or own.shape[-1] % 2:
        return False
    first = held.index(held[-1])
    (ours, our_noise), (other, noise) = (_rotation(keys[first], keys[-1]) for keys in (own, theirs))
    return bool((abs(np.angle(ours * other.conj())) > _MAX_ANGLE + our_noise + noise).any())


def _rotation(before: NDArray[Any], after: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each pair of dimensions' rotation, and its uncertainty, which is infinite if it is none."""
    half = before.shape[-1] // 2
    one, other = (keys[:, :half] + 1j * keys[:, half:].astype(float) for keys in (before, after))
    rotation = np.exp(1j * np.angle((other * one.conj()).sum(axis=0)))
    residual = np.linalg.norm(other - one * rotation)
    if residual > 0.02 * np.linalg.norm(one):
        return rotation, np.full(half, np.inf)
    return rotation, (6 * residual / math.sqrt(one.size) + 1e-4) / (
        np.linalg.norm(one, axis=0) + 1e-9
    )


def mean_divergence(own: Sequence[Logprobs], imported: Sequence[Logprobs]) -> float:
    """KL(own, imported), over the likeliest tokens and the rest as one."""
    total = 0.0
    for expected, found in zip(own, imported, strict=True):
        likeliest, logprobs = expected.top[:_COMPARED_TOKENS], dict(found.top)
        least = found.top[-1][1]
        p = np.exp([logprob for _, logprob in likeliest])
        q = np.exp([logprobs.get(token, least) for token, _ in likeliest])
        p, q = (np.append(each, 1 - each.sum()).clip(min=1e-6) for each in (p, q))
        total += float(p @ np.log(p / q))
    return max(total / len(own), 0.0)
