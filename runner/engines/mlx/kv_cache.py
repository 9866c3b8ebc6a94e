"""The sequences' caches. Those that decode together are merged, and padded to the longest.

Merging and splitting copy, so a batch stays merged until a step needs it otherwise.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from runner.engines.mlx.state import Block, CacheSize, LayerCache, State


@dataclass(eq=False)
class _Batch:
    sequences: list[int]
    layers: list[LayerCache]


class SequenceCaches:
    def __init__(self, new_state: Callable[[], State], size: CacheSize) -> None:
        self._new_state, self._size = new_state, size
        self.states: dict[int, State] = {}  # in a batch, a state has its length and no layers
        self._batches: dict[int, _Batch] = {}
        # Joining copies the whole sequence, so imported blocks wait until it is used.
        self._imported: dict[int, list[Block]] = {}

    def bytes_with(self, sequences: list[int], length: int) -> int:
        """What all would take, with these in one batch and `length` long."""
        chosen = set(sequences)
        lengths = {id: state.length for id, state in self.states.items() if id not in chosen}
        for batch in set(self._batches.values()):
            if chosen.isdisjoint(batch.sequences):
                lengths |= dict.fromkeys(
                    batch.sequences, max(map(lengths.__getitem__, batch.sequences))
                )
        return len(chosen) * self._size.at(length) + sum(map(self._size.at, lengths.values()))

    def own(self, sequence: int) -> State:
        """A sequence's state, with layers of its own."""
        if batch := self._batches.get(sequence):
            self._keep(batch, [])
        if sequence not in self.states:
            self.states[sequence] = self._new_state()
        if blocks := self._imported.pop(sequence, None):
            self.states[sequence].join(blocks)
        return self.states[sequence]

    def append(self, sequence: int, block: Block, count: int) -> State:
        """Add `count` imported tokens."""
        if sequence not in self._imported:
            self.own(sequence)
        self._imported.setdefault(sequence, []).append(block)
        state = self.states[sequence]
        state.length, state.surplus = state.length + count, 0
        return state

    def row_of(self, sequence: int) -> tuple[list[LayerCache], int]:
        """The layers that hold a sequence, and its row in them. Its batch stays merged."""
        if batch := self._batches.get(sequence):
            return batch.layers, batch.sequences.index(sequence)
        return self.own(sequence).layers, 0

    def copy(self, sequence: int) -> State:
        if batch := self._batches.get(sequence):
            row = batch.sequences.index(sequence)
            layers = [layer.extract(row) for layer in batch.layers]
            return replace(self.states[sequence], layers=layers, surplus=0)
        return self.own(sequence).copy()

    def free(self, sequence: int) -> None:
        if batch := self._batches.pop(sequence, None):
            self._keep(batch, [other for other in batch.sequences if other != sequence])
        self.states.pop(sequence, None)
        self._imported.pop(sequence, None)

    def merged(self, sequences: list[int]) -> list[LayerCache]:
        """The layers for one pass over these sequences, with their rows in this order."""
        if len(sequences) == 1:
            return self.own(sequences[0]).layers
        batch = next((self._batches[id] for id in sequences if id in self._batches), None)
        if batch and batch.sequences == sequences:
            return batch.layers
        if batch:
            self._keep(batch, [id for id in batch.sequences if id in sequences])
        if joining := [id for id in sequences if not batch or id not in batch.sequences]:
            states = [self.own(id) for id in joining]
            layers = [
                parts[0].merge(parts) for parts in zip(*(s.layers for s in states), strict=True)
            ]
            for layer, more in zip(batch.layers if batch else (), layers, strict=False):
                layer.extend(more)
            batch = (
                _Batch(batch.sequences + joining, batch.layers)
                if batch
                else _Batch(joining, layers)
            )
            self._batches |= dict.fromkeys(batch.sequences, batch)
            for state in states:
                state.layers, state.surplus = [], 0
        assert batch
        self._keep(batch, sequences)
        return batch.layers

    def _keep(self, batch: _Batch, sequences: list[int]) -> None:
        """Leave these rows in a batch, in this order, and give the others their own layers."""
        for id in batch.sequences:
            if id not in sequences and id in self._batches:
                self.states[id] = self.copy(id)
                self.states[id].detach()
                del self._batches[id]
        if sequences and sequences != batch.sequences:
            for layer in batch.layers:
                layer.filter([batch.sequences.index(id) for id in sequences])
        batch.sequences = list(sequences)
