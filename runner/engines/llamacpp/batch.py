"""What goes into one step's batch: decoding first, then guesses or a share of the prefill."""

from dataclasses import dataclass, field
from typing import NamedTuple

from runner.engines.drafts import Drafter, draft_lengths
from runner.engines.interface import Job
from runner.engines.llamacpp.context import DRAFT_ROWS, Run
from runner.engines.llamacpp.prefixes import Cached
from runner.engines.sampling import Sampler

# The CPU's fast attention kernel needs this many rows, and works in tiles of that size.
_TILE = 64
# Seconds that a step should take: while streams wait on it, and while only new prompts might.
_PAUSE, _QUIET_PAUSE = 0.1, 1.0
# Forced tokens up to this many are evaluated at once. More count as prefill.
_FORCED_ROWS = 32


@dataclass(eq=False)
class Slot:
    """A job that has a sequence in the KV cache."""

    job: Job
    cached: Cached
    sampler: Sampler
    drafter: Drafter = field(default_factory=Drafter)
    marks: set[int] = field(default_factory=set)  # lengths at which to take a checkpoint
    decoding: bool = False

    @property
    def pending(self) -> int:
        return len(self.job.tokens) - len(self.cached.tokens)


class Entry(NamedTuple):
    slot: Slot
    run: Run
    prefill: bool


class BatchPlanner:
    def __init__(self, rows: int, overhead: float | None) -> None:
        """`overhead` is a step's fixed cost, counted in rows. None switches speculation off."""
        self._rows = rows
        self._overhead = overhead
        self._row_seconds = _QUIET_PAUSE / (4 * _TILE)

    def plan(self, slots: list[Slot], speculate: bool = True) -> list[Entry]:
        """`slots` is in order of arrival."""
        decoding: list[Slot] = []
        prefilling: list[Slot] = []
        spare = self._rows - len(slots)
        for slot in slots:
            if slot.decoding and slot.pending <= min(_FORCED_ROWS, spare + 1):
                decoding.append(slot)
                spare -= slot.pending - 1
            else:
                prefilling.append(slot)
        drafts = self._drafts(decoding, spare if speculate and not prefilling else 0)
        entries = [
            Entry(slot, _run(slot, slot.pending, draft), prefill=False)
            for slot, draft in zip(decoding, drafts, strict=True)
        ]
        if prefilling:
            taken = sum(slot.pending for slot in decoding)
            entries += _share_prefill(prefilling, self._step_rows(taken) - taken)
        return entries

    def record(self, rows: int, seconds: float) -> None:
        """Learn how fast prefill is, which changes with the length of the context."""
        if rows >= _TILE:
            self._row_seconds = (self._row_seconds + seconds / rows) / 2

    def _step_rows(self, taken: int) -> int:
        in_time = int((_PAUSE if taken else _QUIET_PAUSE) / self._row_seconds)
        least = taken + _TILE // 2
        return min(self._rows, _TILE * max(in_time // _TILE, -(-least // _TILE)))

    def _drafts(self, slots: list[Slot], rows: int) -> list[list[int]]:
        if self._overhead is None or rows <= 0:
            return [[] for _ in slots]
        for slot in slots:
            slot.drafter.follow(slot.job.tokens)
        drafters = [slot.drafter for slot in slots]
        limits = [slot.job.limit - len(slot.job.tokens) - 1 for slot in slots]
        lengths = draft_lengths(drafters, limits, min(rows, DRAFT_ROWS), self._overhead)
        return [drafter.guess(n) for drafter, n in zip(drafters, lengths, strict=True)]


def _share_prefill(slots: list[Slot], rows: int) -> list[Entry]:
    """Shortest first, so that a short prompt passes a long one. The oldest always gets a part."""
    entries = []
    oldest = slots[0]
    reserved = min(_until_mark(oldest), rows // 4)
    for slot in sorted(slots, key=lambda slot: slot.pending):
        if slot is oldest:
            reserved = 0
        if count := min(_until_mark(slot), rows - reserved):
            entries.append(Entry(slot, _run(slot, count, []), prefill=True))
            rows -= count
    return entries


def _until_mark(slot: Slot) -> int:
    held = len(slot.cached.tokens)
    return min([slot.pending, *(mark - held for mark in slot.marks if mark > held)])


def _run(slot: Slot, count: int, draft: list[int]) -> Run:
    held = len(slot.cached.tokens)
    outputs = 1 + len(draft) if count == slot.pending else 0
    return Run(slot.cached.id, held, slot.job.tokens[held : held + count] + draft, outputs)
