"""How a decoding step is computed: with or without flash attention, and with how much padding.

Which is faster depends on the processor, the weights' type and the model's heads, so each
choice is timed on the steps that it would apply to.
"""

from typing import NamedTuple

from runner.engines.interface import Capabilities, Chunk, StepPlan
from runner.scheduler.autotuner import Autotuner
from runner.scheduler.planner import Slot
from runner.scheduler.prefix_cache import shared_tokens

_MIN_SECONDS = 0.002  # a shorter step has nothing to gain
_MIN_DEPTH = 768  # tokens, below which attention is a small part of a step
_MIN_REPLY = 16  # tokens that may yet come, to pay for a move between pools
# Without flash attention each stream pays for all cells, though at best a third as much for each.
_MAX_WASTE = 3
_ROW_TILE, _MAX_PADDING, _MAX_PADDED_ROWS = 4, 2, 32  # matrix kernels take four rows at once


class _Batch(NamedTuple):
    slots: list[Slot]
    shared: int  # tokens that several of them hold in the same cells


class KernelTuner:
    def __init__(self, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._attention: Autotuner[bool] = Autotuner()
        self._padding: Autotuner[int] = Autotuner()
        self._batch = _Batch([], 0)
        self._flash = True
        self._changed = False  # the step may have moved its sequences, which takes time
        self._seconds = 0.0  # of the last decoding step
        self.padding = 0  # rows that the step gets free of charge, unless drafts take them

    @property
    def trying(self) -> bool:
        """Steps that are compared must be alike, so they take no drafts."""
        return self._attention.trying or self._padding.trying

    def prepare(self, batch: list[Slot]) -> None:
        """Choose for the next step, before it is planned."""
        was, self._flash, self.padding = self._flash, True, 0
        rows = sum([slot.pending for slot in batch])
        plain = rows == len(batch) and not any(slot.prefilling for slot in batch)
        work = tuple(batch) if plain and self._seconds >= _MIN_SECONDS else None
        # Flash attention has its fast kernel from a tile on. An agent's turn is often shorter.
        if rows < self._capabilities.tile:
            self._flash = self._choose_attention(batch, work, was)
        else:
            self._attention.cancel()
        if plain:
            work = None if self._attention.trying else work
            self.padding = self._padding.choose(rows, work, self._paddings(rows))
        else:
            self._padding.cancel()
        self._changed = self._flash != was

    def plan(self, chunks: list[Chunk]) -> StepPlan:
        rows = sum([len(chunk.tokens) for chunk in chunks])
        padding = self.padding if rows == len(chunks) else self._padding.best(rows) or 0
        return StepPlan(chunks, flash_attention=self._flash, padding=padding)

    def record(self, seconds: float) -> bool:
        """Take a decoding step's time. Returns whether it is typical of the steps to come."""
        self._seconds, typical = seconds, not (self._changed or self.trying)
        self._attention.record(seconds)
        self._padding.record(seconds)
        return typical

    def _choose_attention(self, batch: list[Slot], work: object, was: bool) -> bool:
        options, cells, pairs = [True], 0, sum([slot.computed for slot in batch])
        streams, room = len(batch), self._capabilities.second_pool_tokens
        if room and pairs >= _MIN_DEPTH * streams:
            moved = not was and batch[0] in self._batch.slots
            if batch != self._batch.slots:
                self._batch = _Batch(batch, shared_tokens([slot.cached for slot in batch]))
            cells = pairs - self._batch.shared
            fits = cells + streams + self._capabilities.max_draft_tokens <= room and (
                streams == 1 or self._capabilities.trims_anywhere
            )
            left = max(slot.request.limit - len(slot.request.tokens) for slot in batch)
            if fits and streams * cells < _MAX_WASTE * pairs and (left >= _MIN_REPLY or moved):
                options.append(False)
        shape = streams.bit_length(), cells.bit_length(), 4 * streams * cells // max(pairs, 1)
        return self._attention.choose(shape, work, options)

    def _paddings(self, rows: int) -> list[int]:
        padding = -rows % _ROW_TILE
        most = min(_MAX_PADDED_ROWS, self._capabilities.batch_size)
        pads = self._capabilities.takes_padding and 0 < padding <= _MAX_PADDING
        return [0, padding] if pads and rows + padding <= most else [0]
