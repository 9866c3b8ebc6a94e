"""How a step is computed: with or without flash attention, and with how much padding.

Which is faster depends on the processor, the weights' type and the model's heads, so each
choice is timed on the steps that it would apply to.
"""

from collections.abc import Hashable
from typing import NamedTuple

from runner.engines.interface import Capabilities, StepPlan
from runner.scheduler.autotuner import Autotuner
from runner.scheduler.cost_model import CostModel
from runner.scheduler.planner import Scheduled, Slot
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
    def __init__(self, capabilities: Capabilities, costs: CostModel) -> None:
        self._capabilities, self._costs = capabilities, costs
        self._attention, self._padding = Autotuner(), Autotuner()
        self._batch = _Batch([], 0)
        self._unflashed: list[Slot] = []  # those whose last step went without flash attention
        self._flash = True
        self._moved = False  # the step may have moved its sequences, which takes time
        self._seconds = 0.0  # of the last decoding step
        self.padding = 0  # rows that the step gets free of charge, unless drafts take them

    @property
    def trying(self) -> bool:
        """Steps that are compared must be alike, so they take no drafts."""
        return self._attention.trying or self._padding.trying

    def prepare(self, batch: list[Slot]) -> None:
        """Choose for the next step, before it is planned."""
        rows = sum([slot.pending for slot in batch])
        plain = rows == len(batch) and not any(slot.prefilling for slot in batch)
        timed = rows if plain and self._seconds >= _MIN_SECONDS else 0
        # Flash attention has its fast kernel from a tile on. An agent's turn is often shorter.
        short = rows < self._capabilities.tile and not self._fills_tile(batch, rows)
        self._flash = not self._attention.choose(self._shape(batch) if short else None, timed)
        padding = self._to_multiple(rows) if plain else 0
        padded = self._padding.choose(
            rows if padding else None, 0 if self._attention.trying else timed
        )
        self.padding = padding if padded else 0
        was = [slot for slot in batch if slot in self._unflashed]
        self._moved = len(was) != (0 if self._flash else len(batch))
        if self._moved:
            self._unflashed = [] if self._flash else batch

    def plan(self, scheduled: list[Scheduled]) -> StepPlan:
        chunks = [item.chunk for item in scheduled]
        rows, padding = sum([len(chunk.tokens) for chunk in chunks]), self.padding
        if self._flash and self._fills_tile([item.slot for item in scheduled], rows):
            padding = self._capabilities.tile - rows
        elif rows > len(chunks):
            padding = self._to_multiple(rows) if self._padding.verdict(rows) else 0
        return StepPlan(chunks, flash_attention=self._flash, padding=padding)

    def record(self, seconds: float) -> bool:
        """Take a decoding step's time. Returns whether it is typical of the steps to come."""
        self._seconds = seconds
        self._attention.record(seconds)
        self._padding.record(seconds)
        return not (self._moved or self.trying)

    def _shape(self, batch: list[Slot]) -> Hashable | None:
        """What decides the gain of going without flash attention; None where there can be none."""
        capabilities, streams = self._capabilities, len(batch)
        pairs, room = sum([slot.computed for slot in batch]), capabilities.second_pool_tokens
        if not room or pairs < _MIN_DEPTH * streams:
            return None
        if batch != self._batch.slots:
            self._batch = _Batch(batch, shared_tokens([slot.cached for slot in batch]))
        cells = pairs - self._batch.shared
        fits = cells + streams + capabilities.max_draft_tokens <= room
        left = max(slot.request.limit - len(slot.request.tokens) for slot in batch)
        pays = left >= _MIN_REPLY or batch[0] in self._unflashed
        if not (fits and pays and (streams == 1 or capabilities.trims_anywhere)):
            return None
        if (waste := streams * cells / pairs) >= _MAX_WASTE:
            return None
        return (streams - 1).bit_length(), (pairs // streams).bit_length(), int(2 * waste)

    def _fills_tile(self, batch: list[Slot], rows: int) -> bool:
        """Whether a short prefill would be faster if it were padded to a tile."""
        capabilities = self._capabilities
        short = capabilities.tile // 2 <= rows < capabilities.tile <= capabilities.batch_size
        # A recurrent model computes sequences of unlike lengths in separate passes.
        if not (short and capabilities.takes_padding) or capabilities.recurrent:
            return False
        depth = max((slot.computed for slot in batch if slot.prefilling), default=0)
        return depth >= _MIN_DEPTH and self._costs.tile_is_faster(rows, depth)

    def _to_multiple(self, rows: int) -> int:
        padding = -rows % _ROW_TILE
        fits = rows + padding <= min(_MAX_PADDED_ROWS, self._capabilities.batch_size)
        return (
            padding if fits and padding <= _MAX_PADDING and self._capabilities.takes_padding else 0
        )
