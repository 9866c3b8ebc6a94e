"""One sequence's cache, and exact ways to take it back to an earlier token."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from runner.engines.mlx.library import ArraysCache, CacheList, KVCache, RotatingKVCache

Layer = Any  # one of mlx-lm's cache classes

_SLACK: int = KVCache.step  # mlx-lm grows a cache by this many tokens at a time
_MAX_CHECKPOINTS = 8


@dataclass
class State:
    """Attention over the whole past can be cut anywhere. A sliding window or a recurrent layer
    forgets, so it goes back only to a checkpoint: a copy of the parts that forget."""

    layers: list[Layer]
    length: int = 0
    checkpoints: dict[int, list[Layer]] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        kept = (part for parts in self.checkpoints.values() for part in parts)
        return sum(part.nbytes for part in [*self.layers, *kept])

    @property
    def forgets(self) -> bool:
        return bool(_forgetful(self.layers))

    @property
    def can_batch(self) -> bool:
        return all(hasattr(p, "merge") and not getattr(p, "keep", 0) for p in _parts(self.layers))

    @property
    def can_undo(self) -> bool:
        return all(type(part) is RotatingKVCache for part in _forgetful(self.layers))

    def evaluate(self) -> None:
        mx.eval(arrays_of(self.layers))

    def is_sound(self) -> bool:
        """A NaN anywhere reaches the last layer."""
        return not any(mx.isnan(array).any().item() for array in arrays_of(self.layers[-1:]))

    def checkpoint(self) -> None:
        # A round trip through a batch drops the surplus that a long pass leaves in a window.
        kept = [part.merge([part]).extract(0) for part in _forgetful(self.layers)]
        mx.eval(arrays_of(kept))
        self.checkpoints[self.length] = kept
        if len(self.checkpoints) > _MAX_CHECKPOINTS:
            self.drop_checkpoint()

    def drop_checkpoint(self) -> None:
        """The first two end a system prompt, and the last two begin the latest turn."""
        lengths = sorted(self.checkpoints)
        del self.checkpoints[lengths[2] if len(lengths) > 4 else lengths[-1]]

    def reach(self, wanted: int) -> int:
        """The longest prefix, of at most `wanted` tokens, that `branch` can give."""
        if wanted >= self.length or not self.forgets:
            return min(wanted, self.length)
        return max((length for length in self.checkpoints if length <= wanted), default=0)

    def branch(self, length: int) -> "State":
        """An independent state of the first `length` tokens. Arrays are shared until written."""
        layers = copy.deepcopy(self.layers)
        for part, kept in zip(_forgetful(layers), self.checkpoints.get(length, ()), strict=False):
            part.state = copy.deepcopy(kept.state)
        for part in _parts(layers):
            if type(part) is KVCache and not part.empty():
                part.state = part.keys[..., :length, :], part.values[..., :length, :], length
        return State(layers, length, {n: c for n, c in self.checkpoints.items() if n <= length})

    def undo(self, count: int) -> None:
        """Take back the end of the last pass, but not its first token.

        A pass of several tokens leaves a window in order and longer by as many, so this is exact
        even where mlx-lm calls the cache untrimmable.
        """
        if count == 0:
            return
        self.length -= count
        for part in _parts(self.layers):
            part.trim(count)
            if type(part) is RotatingKVCache and not part.empty():
                part.keys, part.values = part.keys[..., :-count, :], part.values[..., :-count, :]

    def detach(self) -> None:
        """Let go of the batch that these layers were cut from."""
        for part in _parts(self.layers):
            if isinstance(part, ArraysCache):
                part.cache = [mx.contiguous(array) for array in part.cache]
        mx.async_eval(arrays_of(self.layers))


class Footprint(NamedTuple):
    """The most bytes that a sequence's cache takes."""

    fixed: int  # of the parts that forget, and so also of one checkpoint
    per_token: int

    @classmethod
    def of(cls, state: State) -> "Footprint":
        fixed = per_token = 0
        for part in _parts(state.layers):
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


def _parts(layers: list[Layer]) -> Iterator[Layer]:
    for layer in layers:
        if isinstance(layer, CacheList):
            yield from _parts(layer.caches)
        else:
            yield layer


def _forgetful(layers: list[Layer]) -> list[Layer]:
    return [part for part in _parts(layers) if type(part) is not KVCache]


def arrays_of(layers: list[Layer]) -> list[mx.array]:
    leaves = dict(tree_flatten([part.state for part in _parts(layers)])).values()
    return [leaf for leaf in leaves if isinstance(leaf, mx.array)]
