"""One sequence's cache, and exact ways to trim it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache

LayerCache = Any  # one of mlx-lm's cache classes
Block = dict[int, tuple[mx.array, mx.array]]  # keys and values, by the index of their part

_SLACK: int = KVCache.step  # mlx-lm grows a cache by this many tokens at a time


@dataclass(eq=False)
class Snapshot:
    """A checkpoint: copies of the parts that cannot be trimmed."""

    parts: list[LayerCache]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


@dataclass
class State:
    layers: list[LayerCache]
    length: int = 0
    # A pass of several tokens leaves a window in order and longer by as many. So all but its first
    # token can be trimmed exactly, even where mlx-lm calls the cache untrimmable.
    surplus: int = 0
    # With M-RoPE an image takes fewer positions than tokens. For each image: where it ends, and
    # how far a token's position differs from its index after that.
    shifts: tuple[tuple[int, int], ...] = ()

    @property
    def shift(self) -> int:
        return self.shifts[-1][1] if self.shifts else 0

    @property
    def trims_anywhere(self) -> bool:
        return not untrimmable(self.layers)

    @property
    def recurrent(self) -> bool:
        return any(type(part) is not RotatingKVCache for part in untrimmable(self.layers))

    @property
    def can_batch(self) -> bool:
        return all(hasattr(p, "merge") and not getattr(p, "keep", 0) for p in parts_of(self.layers))

    def has_nan(self) -> bool:
        """A NaN anywhere reaches the last layer."""
        return any(mx.isnan(array).any().item() for array in arrays_of(self.layers[-1:]))

    def checkpoint(self) -> Snapshot:
        # A round trip through a batch drops a window's surplus.
        parts = [part.merge([part]).extract(0) for part in untrimmable(self.layers)]
        mx.eval(arrays_of(parts))
        return Snapshot(parts)

    def copy(self) -> "State":
        """Arrays are shared until they are written."""
        return replace(self, layers=copy.deepcopy(self.layers))

    def trim(self, length: int, checkpoint: Snapshot | None) -> None:
        count, self.length = self.length - length, length
        self.shifts = tuple((end, shift) for end, shift in self.shifts if end <= length)
        if checkpoint:
            for part, saved in zip(untrimmable(self.layers), checkpoint.parts, strict=True):
                part.state = copy.deepcopy(saved.state)
        self.surplus = 0 if checkpoint else max(self.surplus - count, 0)
        for part in parts_of(self.layers) if count else ():
            if part.empty():  # it borrows another layer's cache
                continue
            if type(part) is KVCache:
                part.trim(count)
                if part.keys.shape[2] > length + _SLACK:  # a copy gives the memory back
                    kept = (mx.contiguous(a[..., :length, :]) for a in (part.keys, part.values))
                    part.keys, part.values = kept
            elif not checkpoint:
                part.trim(count)
                part.keys, part.values = part.keys[..., :-count, :], part.values[..., :-count, :]

    def join(self, blocks: list[Block]) -> None:
        """Append imported blocks, which `length` already counts, to the parts that they name."""
        parts = list(parts_of(self.layers))
        for index in blocks[0]:
            part = parts[index]
            pieces = [] if part.empty() else [part.keys_and_values()]
            pieces += [block[index] for block in blocks]
            keys, values = (mx.concatenate(list(a), axis=2) for a in zip(*pieces, strict=True))
            part.state = keys, values, self.length

    def detach(self) -> None:
        """Let go of the arrays that these layers were cut from."""
        for part in parts_of(self.layers):
            if isinstance(part, ArraysCache):
                part.cache = [mx.contiguous(array) for array in part.cache]
        mx.async_eval(arrays_of(self.layers))


class CacheSize(NamedTuple):
    """The most bytes that a sequence's cache takes."""

    fixed: int  # of the parts that cannot be trimmed, and so also of one checkpoint
    per_token: int

    @classmethod
    def of(cls, state: State) -> "CacheSize":
        fixed = per_token = 0
        for part in parts_of(state.layers):
            if getattr(part, "keys", None) is None:
                fixed += part.nbytes
            elif isinstance(part, RotatingKVCache):
                fixed += part.nbytes // part.keys.shape[2] * part.max_size
            else:
                per_token += part.nbytes // part.keys.shape[2]
        return cls(fixed, per_token)

    def at(self, length: int) -> int:
        return self.fixed + self.per_token * (length + _SLACK)

    def longest(self, nbytes: int, limit: int) -> int:
        """The most tokens, up to `limit`, that fit in `nbytes`."""
        if self.at(limit) <= nbytes:
            return limit
        return max(nbytes - self.at(0), 0) // (self.per_token or 1)


def parts_of(layers: list[LayerCache]) -> Iterator[LayerCache]:
    for layer in layers:
        if isinstance(layer, CacheList):
            yield from parts_of(layer.caches)
        else:
            yield layer


def untrimmable(layers: list[LayerCache]) -> list[LayerCache]:
    return [part for part in parts_of(layers) if type(part) is not KVCache]


def arrays_of(layers: list[LayerCache]) -> list[mx.array]:
    leaves = dict(tree_flatten([part.state for part in parts_of(layers)])).values()
    return [leaf for leaf in leaves if isinstance(leaf, mx.array)]
