"""Moving sequences between mlx-lm's caches and the layout of `kv_layout`."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

from runner.engines import kv_layout
from runner.engines.interface import LayoutError, Tensors
from runner.engines.kv_layout import BFLOAT16, FLOAT16, FLOAT32, INT32, Attention, Spec
from runner.engines.mlx.kv_cache import SequenceCaches
from runner.engines.mlx.state import LayerCache, Snapshot, State, parts_of, untrimmable

_TYPES: dict[mx.Dtype, np.dtype[Any]] = {
    mx.float16: FLOAT16,
    mx.bfloat16: BFLOAT16,
    mx.float32: FLOAT32,
    mx.int32: INT32,
}
_PRIVATE = "mlx."
# With M-RoPE, for each token: how far the next one's position differs from its index.
_SHIFTS = f"{_PRIVATE}shifts"


class Exporter:
    def __init__(self, caches: SequenceCaches, example: State, mrope: bool) -> None:
        """`example` has read a token, which need not be computed. Raises LayoutError."""
        self._caches, self._mrope = caches, mrope
        parts = list(parts_of(example.layers))
        for part in parts:
            if type(part) not in (KVCache, RotatingKVCache, ArraysCache):
                raise LayoutError(f"it has a cache of the kind {type(part).__name__}")
        # Parts go by their index. An empty one borrows another layer's cache.
        self._full = [n for n, p in enumerate(parts) if type(p) is KVCache and not p.empty()]
        self._token_specs = {
            name: _spec(array[0, :, 0])
            for name, array in _keys_and_values("full", [parts[n] for n in self._full])
        }
        self._windows = {
            name: (part.max_size, _spec(array[0, :, 0]))
            for layer, part in enumerate(_windows(untrimmable(example.layers)))
            for name, array in _named("window", layer, part)
        }
        self._state_specs = {name: _spec(array) for name, array in _recurrent_state(parts)}

    def export_tokens(self, sequence: int, start: int, end: int) -> Tensors:
        layers, row = self._caches.row_of(sequence)
        state, parts = self._caches.states[sequence], list(parts_of(layers))
        if end > state.length:
            raise LayoutError(f"MLX lacks some of the tokens from {start} to {end}")
        arrays = {}
        for layer, part in enumerate(parts[n] for n in self._full):
            padding = part.size() - state.length  # a batch's rows end together
            for name, array in _named("full", layer, part):
                arrays[name] = array[row, :, padding + start : padding + end].swapaxes(0, 1)
        tensors = _to_host(arrays)
        if self._mrope:
            tensors[_SHIFTS] = np.zeros(end - start, INT32)
            for image_end, shift in state.shifts:
                tensors[_SHIFTS][max(image_end - 1 - start, 0) :] = shift
        return tensors

    def import_tokens(self, sequence: int, start: int, end: int, tensors: Tensors) -> None:
        specs = {name: _rows(end - start, spec) for name, spec in self._token_specs.items()}
        if self._mrope:
            specs[_SHIFTS] = Spec((end - start,), INT32)
        tensors = kv_layout.conform(tensors, specs)
        block = {index: _from_host("full", n, tensors) for n, index in enumerate(self._full)}
        state = self._caches.append(sequence, block, end - start)
        assert state.length == end
        for image_end, shift in enumerate(tensors[_SHIFTS].tolist() if self._mrope else (), 1):
            if shift != state.shift:
                state.shifts = (*state.shifts, (start + image_end, shift))

    def export_checkpoint(self, checkpoint: Snapshot, length: int) -> Tensors:
        arrays = dict(_recurrent_state(checkpoint.parts))
        for layer, part in enumerate(_windows(checkpoint.parts)):
            if part.offset != length:
                raise LayoutError(f"the checkpoint lacks the window before token {length}")
            count = kv_layout.window_tokens(part.max_size, length)
            for name, array in _named("window", layer, part):
                arrays[name] = array[0, :, -count:].swapaxes(0, 1)
        return _to_host(arrays)

    def import_checkpoint(self, sequence: int, length: int, tensors: Tensors) -> None:
        specs = {
            name: _rows(kv_layout.window_tokens(window, length), spec)
            for name, (window, spec) in self._windows.items()
        }
        tensors = kv_layout.conform(tensors, specs | self._state_specs)
        parts = untrimmable(self._caches.own(sequence).layers)
        recurrent = (_array(tensors[name]) for name in self._state_specs)
        for part in parts:
            if type(part) is ArraysCache:
                part.cache = [next(recurrent) for _ in part.cache]
        for layer, part in enumerate(_windows(parts)):
            # mlx-lm's full window has one more token, which the next one replaces unread.
            padding = [(0, 0), (0, 0), (int(length >= part.max_size), 0), (0, 0)]
            keys, values = (mx.pad(a, padding) for a in _from_host("window", layer, tensors))
            part.state = keys, values, length, part.keep, part.max_size, keys.shape[2]


def _windows(parts: list[LayerCache]) -> list[LayerCache]:
    return [part for part in parts if type(part) is RotatingKVCache]


def _named(attention: Attention, layer: int, part: LayerCache) -> Iterator[tuple[str, mx.array]]:
    yield kv_layout.name(attention, layer, "keys"), part.keys
    yield kv_layout.name(attention, layer, "values"), part.values


def _keys_and_values(
    attention: Attention, parts: list[LayerCache]
) -> Iterator[tuple[str, mx.array]]:
    for layer, part in enumerate(parts):
        yield from _named(attention, layer, part)


def _recurrent_state(parts: list[LayerCache]) -> Iterator[tuple[str, mx.array]]:
    arrays = (array for part in parts if type(part) is ArraysCache for array in part.cache)
    return ((f"{_PRIVATE}state.{index}", array) for index, array in enumerate(arrays))


def _spec(array: mx.array) -> Spec:
    if array.dtype not in _TYPES:
        raise LayoutError(f"its cache has the type {array.dtype}")
    return Spec(array.shape, _TYPES[array.dtype])


def _rows(count: int, row: Spec) -> Spec:
    return Spec((count, *row.shape), row.dtype)


def _to_host(arrays: dict[str, mx.array]) -> Tensors:
    """Copies, since MLX would copy a whole cache to write to it while a view of it lives."""
    views = {name: a.view(mx.uint16) if a.dtype == mx.bfloat16 else a for name, a in arrays.items()}
    mx.eval(views)
    return {name: np.array(view, order="C") for name, view in views.items()}


def _array(tensor: Any) -> mx.array:
    array = mx.array(tensor)
    return array.view(mx.bfloat16) if tensor.dtype == BFLOAT16 else array


def _from_host(attention: Attention, layer: int, tensors: Tensors) -> tuple[mx.array, mx.array]:
    """A layer's keys and values, as [1, heads, tokens, dim]."""
    keys, values = (
        _array(tensors[kv_layout.name(attention, layer, part)]).swapaxes(0, 1)[None]
        for part in ("keys", "values")
    )
    return keys, values
