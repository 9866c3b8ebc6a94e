"""The KV cache: a main pool, and on a CPU a second one that computes without flash attention.

llama.cpp fixes the attention kernel for each context. On a CPU, flash attention is the faster one
for prefill and for unrelated streams, and the slower one for a few tokens deep in a context.
Without it a step pays for every cell in the pool, so the second pool holds only a step's sequences.

A sequence lives in one pool. The other may hold a prefix of it, so that a move copies only the
tokens that are new. Checkpoints always have the main pool's format.
"""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from runner.engines.interface import CacheFull, Chunk, Tensors
from runner.engines.llamacpp import native
from runner.engines.llamacpp.context import Context, State
from runner.engines.llamacpp.export import Exporter

_BLOCK = 256  # tokens that are copied at once
_SLACK = 256  # llama.cpp rounds the cells that a step reads up to this
_MAX_PADDED_OUTPUTS = 3


class Pool:
    """A context, and which tokens its sequences hold."""

    def __init__(self, context: Context, exporter: Exporter | None, sequences: int) -> None:
        self.context, self._exporter, self.sequences = context, exporter, sequences
        # Each computed token has a number of its own, which its copies and forks keep.
        self.cells: dict[int, list[int]] = {}
        self.exports = exporter is not None

    @property
    def exporter(self) -> Exporter:
        assert self._exporter
        return self._exporter

    def id(self, sequence: int) -> int:
        """llama.cpp's id for it. A pool has either all ids, or one that sequences take in turn."""
        return sequence % self.sequences

    def grow_until(self, fits: Callable[[], bool]) -> None:
        while not fits():
            if not self.context.grow():
                raise CacheFull

    def trim(self, sequence: int, length: int) -> None:
        """For a copy: its window or recurrent state may be lost."""
        if len(held := self.cells.get(sequence, ())) > length:
            if self.context.recurrent and length:
                self.exporter.drop_state(self.id(sequence))
            self.context.truncate(self.id(sequence), length)
            self.cells[sequence] = list(held[:length])

    def free(self, sequence: int) -> None:
        if self.cells.pop(sequence, None) is not None:
            self.context.truncate(self.id(sequence), 0)


class Pools:
    def __init__(self, main: Pool, open_second: Callable[[int], Pool]) -> None:
        """`open_second` is given the cells to start with."""
        self._main = main
        self._open_second: Callable[[int], Pool] | None = open_second
        self._second: Pool | None = None
        self._homes: dict[int, Pool] = {}  # of the sequences that have moved
        self._numbers = itertools.count()

    def evaluate(self, chunks: list[Chunk], flash: bool, padding: int) -> Context:
        """Returns the context that has the logits. Raises CacheFull."""
        pool = self._enter([chunk.sequence for chunk in chunks], flash)
        if not flash and padding + sum(len(c.tokens) for c in chunks) > pool.context.batch_size:
            return self.evaluate(chunks, True, padding)
        batch = [chunk._replace(sequence=pool.id(chunk.sequence)) for chunk in chunks]
        # It lies in the exporter's own sequence. A decoding step pads its outputs too.
        outputs = padding if padding <= _MAX_PADDED_OUTPUTS else 0
        filler = Chunk(pool.sequences, 0, [0] * padding, outputs)
        if padding and pool.context.evaluate([*batch, filler]):
            pool.context.truncate(filler.sequence, 0)
        else:
            try:
                pool.grow_until(partial(pool.context.evaluate, batch))
            except CacheFull:
                if flash:
                    raise
                return self.evaluate(chunks, True, padding)
        for chunk in chunks:
            self._extend(pool, chunk.sequence, len(chunk.tokens))
        return pool.context

    def append(self, sequence: int, count: int, fits: Callable[[], bool]) -> None:
        """Let `fits` add so many tokens to a sequence, in the main pool. Raises CacheFull."""
        self.to_main(sequence)
        self._main.grow_until(fits)
        self._extend(self._main, sequence, count)

    def to_main(self, sequence: int) -> None:
        """Raises CacheFull."""
        self._move(sequence, self._main)

    def min_length(self, sequence: int, length: int) -> int:
        home = self._home(sequence)
        return home.context.min_length(home.id(sequence), length)

    def checkpoint(self, sequence: int) -> State:
        home = self._home(sequence)
        return self._state(home, sequence, len(home.cells.get(sequence, ())), self._main)

    def export_tokens(self, sequence: int, start: int, end: int) -> Tensors:
        home = self._home(sequence)
        return home.exporter.export_tokens(home.id(sequence), start, end)

    def fork(self, source: int, target: int, length: int, checkpoint: State | None) -> bool:
        home = self._home(source)
        if home is self._main or source == target:
            if checkpoint is not None and home is not self._main:
                position = home.context.position(home.id(source), length) - 1
                checkpoint = home.exporter.adopt(checkpoint, self._main.exporter, position)
            forked = _fork_within(home, source, target, length, checkpoint)
        else:
            try:
                self._copy(source, target, length, self._main, checkpoint)
                forked = True
            except CacheFull:
                forked = False
        if not (forked and length):
            self.free(target)
        for pool in self._pools():
            pool.trim(target, length)
        return forked

    def free(self, sequence: int) -> None:
        self._homes.pop(sequence, None)
        for pool in self._pools():
            pool.free(sequence)
        if self._second and not self._second.cells:
            self.close()

    def set_threads(self, threads: int) -> None:
        for pool in self._pools():
            pool.context.set_threads(threads)

    def close(self) -> None:
        """Give back the second pool's memory."""
        if self._second:
            self._second.context.close()
            self._second = None

    def _pools(self) -> list[Pool]:
        return [self._main, self._second] if self._second else [self._main]

    def _home(self, sequence: int) -> Pool:
        return self._homes.get(sequence, self._main)

    def _extend(self, pool: Pool, sequence: int, count: int) -> None:
        pool.cells.setdefault(sequence, []).extend(itertools.islice(self._numbers, count))

    def _enter(self, sequences: list[int], flash: bool) -> Pool:
        """Bring a step's sequences into one pool. The main one serves if the second cannot."""
        if not flash and (second := self._cleared_second(sequences)):
            with suppress(CacheFull):
                for sequence in sequences:
                    self._move(sequence, second)
                return second
        for sequence in sequences:
            self.to_main(sequence)
        return self._main

    def _cleared_second(self, sequences: list[int]) -> Pool | None:
        """The second pool, rid of other sequences. Raises CacheFull if the main one lacks room."""
        second = self._second
        if second and second.cells.keys() == set(sequences):
            return second
        cells = {each: self._home(each).cells.setdefault(each, []) for each in sequences}
        needed = _distinct(cells.values())
        size = needed + max(_SLACK, needed // 2)  # growing would copy it all again
        second = self._second = second or self._opened(size)
        if not second or len(sequences) > second.sequences:
            return None
        others = [sequence for sequence in second.cells if sequence not in sequences]
        for sequence in others:
            self.to_main(sequence)
        # Another sequence's prefix is worth sharing before it goes, unless there is only one id.
        for sequence in sequences if second.sequences > 1 else ():
            _share_prefix(second, sequence, cells[sequence])
        most = _distinct(second.cells.values())
        for sequence in others:
            second.free(sequence)
        if most > needed + max(_SLACK, needed // 4):
            second.context.resize(size)  # or the step would pay for the gaps
        return second

    def _opened(self, cells: int) -> Pool | None:
        try:
            return self._open_second(cells) if self._open_second else None
        except native.LoadError:
            self._open_second = None
            return None

    def _move(self, sequence: int, pool: Pool) -> None:
        if (home := self._home(sequence)) is not pool:
            self._copy(sequence, sequence, len(home.cells.setdefault(sequence, [])), pool)
            self._homes[sequence] = pool

    def _copy(
        self, source: int, target: int, length: int, pool: Pool, checkpoint: State | None = None
    ) -> None:
        """Give `target` the first tokens of `source`, in the pool where that does not live."""
        home = self._home(source)
        cells = home.cells[source][:length]
        for start in range(_share_prefix(pool, target, cells), length, _BLOCK):
            end = min(start + _BLOCK, length)
            tensors = home.exporter.export_tokens(home.id(source), start, end)
            load = partial(pool.exporter.import_tokens, pool.id(target), start, end, tensors)
            pool.grow_until(load)
            pool.cells[target] += cells[start:end]
        if length and not pool.context.trims_anywhere:
            state = self._state(home, source, length, pool) if checkpoint is None else checkpoint
            if not pool.context.restore(pool.id(target), state):
                raise CacheFull

    def _state(self, home: Pool, sequence: int, length: int, pool: Pool) -> State:
        """A sequence's window or recurrent state at this length, in the format of `pool`."""
        id = home.id(sequence)
        if home is pool:
            return home.context.save(id)
        position = home.context.position(id, length) - 1
        return pool.exporter.adopt(home.exporter.state_at(id, length), home.exporter, position)


def _fork_within(
    pool: Pool, source: int, target: int, length: int, checkpoint: State | None
) -> bool:
    context, id = pool.context, pool.id(target)
    if target != source:
        context.share(source, target, length)
        if context.window and checkpoint is None:
            # llama.cpp never recycles a shared cell, so each sequence needs its own window.
            checkpoint = context.save(target)
        pool.cells[target] = pool.cells.get(source, [])[:length]
    # In this order, because a recurrent state refuses to be trimmed but not to be replaced.
    restored = checkpoint is None or context.restore(id, checkpoint)
    context.truncate(id, length if restored else 0)
    del pool.cells.setdefault(target, [])[length:]
    return restored


def _share_prefix(pool: Pool, target: int, cells: list[int]) -> int:
    """Make `target` hold as many of `cells` as the pool has. Returns how many."""
    common = {sequence: _common(held, cells) for sequence, held in pool.cells.items()}
    length = common.get(target, 0)
    holder = max(common, key=common.__getitem__, default=target)
    if common.get(holder, 0) > length:
        length = common[holder]
        pool.free(target)
        pool.context.share(holder, target, length)
        pool.cells[target] = pool.cells[holder][: None if pool.context.recurrent else length]
    pool.trim(target, length)
    pool.cells.setdefault(target, [])
    return length


def _common(one: list[int], other: list[int]) -> int:
    """Sequences that share a cell share all before it."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda i: one[i] != other[i])


def _distinct(sequences: Iterable[list[int]]) -> int:
    ordered = sorted(sequences)
    return sum(map(len, ordered)) - sum(itertools.starmap(_common, itertools.pairwise(ordered)))
