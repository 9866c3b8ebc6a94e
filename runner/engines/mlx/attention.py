"""Positions and masks for images, in mlx-lm's text models.

Those models ask each layer's cache for both, so a pass is given views that answer differently.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx_lm.models.cache import RotatingKVCache

from runner.engines.mlx.state import LayerCache


class _View:
    def __init__(self, cache: LayerCache, **replaced: Any) -> None:
        vars(self).update(replaced, _cache=cache)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


def shifted(layers: list[LayerCache], shift: mx.array) -> list[LayerCache]:
    """Add to the positions: a number for each row, or for one row's image, (3, tokens) of them."""
    return [_View(c, offset=c.offset + shift) if hasattr(c, "offset") else c for c in layers]


def bidirectional(layers: list[LayerCache]) -> list[LayerCache]:
    """Let a pass's tokens see those after them, in the layers that have a sliding window."""
    return [
        _View(c, make_mask=partial(_window_mask, c)) if isinstance(c, RotatingKVCache) else c
        for c in layers
    ]


def _window_mask(cache: LayerCache, count: int, window_size: int, **_: Any) -> Any:
    causal = cache.make_mask(count, window_size=window_size, return_array=True)
    if count == 1:
        return causal
    return causal | mx.triu(mx.ones_like(causal), causal.shape[1] - count)


def use_mrope(network: Any, section: Sequence[int]) -> None:
    for layer in network.modules():
        if hasattr(layer, "rope"):
            layer.update_modules({"rope": _MRoPE(layer.rope, section)})


class _MRoPE(Module):
    """A RoPE that also takes a time, a row and a column for each token, as Qwen3.5's does."""

    def __init__(self, rope: Any, section: Sequence[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rope = rope
        # The frequencies go to the three axes in turn, and those left over to time.
        self._axes = [i % 3 if i < 3 * section[i % 3] else 0 for i in range(rope.dims // 2)] * 2

    def __call__(self, x: mx.array, offset: Any = 0) -> Any:
        if getattr(offset, "ndim", 0) < 2:  # text, where the three are equal
            return self._rope(x, offset=offset)
        _, heads, count, size = x.shape
        # RoPE takes an offset for each row, so each token becomes three rows.
        rows = mx.tile(x.swapaxes(0, 2), (3, 1, 1, 1))
        rotated = self._rope(rows, offset=offset.flatten()).reshape(3, count, heads, size)
        chosen = mx.array(self._axes + [0] * (size - len(self._axes))).reshape(1, 1, 1, size)
        return mx.take_along_axis(rotated, chosen, axis=0).swapaxes(1, 2)
