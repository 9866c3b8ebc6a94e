"""What goes into a batch: decoding first, then guesses or a share of the prefill."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from runner.engines.drafts import Drafter, draft_lengths
from runner.engines.interface import Job
from runner.engines.llamacpp.context import DRAFT_ROWS, Run
from runner.engines.llamacpp.costs import TILE, StepCosts
from runner.engines.llamacpp.prefixes import Cached, common_length
from runner.engines.sampling import Sampler

# Seconds that a batch should take: while streams wait on it, and while only new prompts might.
_PAUSE, _QUIET_PAUSE = 0.1, 2.0
# Forced tokens up to this many are evaluated at once. More count as prefill.
FORCED_ROWS = 32
# In a mixed batch, a whole tile of rows attends to each stream's context. Past this many tokens
# of that, a second batch is cheaper.
_MIXED_CONTEXT = 512
# A recurrent model saves its state before guesses, and repeats the right ones after a wrong one.
_RECURRENT_CHANCE = 0.9


@dataclass(eq=False)
class Slot:
    """A job that has a sequence in the KV cache."""

    job: Job
    cached: Cached
    sampler: Sampler
    drafter: Drafter = field(default_factory=Drafter)
    marks: set[int] = field(default_factory=set)  # lengths at which to take a checkpoint
    prefilling: bool = True

    @property
    def pending(self) -> int:
        return len(self.job.tokens) - len(self.cached.tokens)


class Entry(NamedTuple):
    slot: Slot
    run: Run
    prefill: bool


class BatchPlanner:
    def __init__(self, rows: int, costs: StepCosts, recurrent: bool) -> None:
        self._rows = rows
        self._costs = costs
        self._recurrent = recurrent
        self._streaming = False  # some reply waits on this step

    def groups(self, slots: list[Slot]) -> list[list[Slot]]:
        """The batches of one step."""
        prefilling = [slot for slot in slots if slot.prefilling]
        self._streaming = len(prefilling) < len(slots)
        if not prefilling:
            return [slots]
        decoding = [slot for slot in slots if not slot.prefilling]
        prompt = prefilling[0].cached.tokens
        contexts = (slot.cached.tokens for slot in decoding)
        unshared = sum(len(tokens) - common_length(tokens, prompt) for tokens in contexts)
        return [slots] if unshared <= _MIXED_CONTEXT else [prefilling, decoding]

    def plan(self, group: list[Slot], speculate: bool) -> list[Entry]:
        """`group` is in order of arrival."""
        entries: list[Entry] = []
        prefilling: list[Slot] = []
        spare = self._rows - len(group)
        for slot in group:
            if slot.prefilling or (pending := slot.pending) > spare + 1:
                prefilling.append(slot)
            else:
                entries.append(Entry(slot, _run(slot, pending), False))
                spare -= pending - 1
        if prefilling:
            taken = sum(len(entry.run.tokens) for entry in entries)
            entries += _share_prefill(prefilling, self._batch_rows(taken) - taken)
        elif speculate:
            self._add_guesses(entries, min(spare, DRAFT_ROWS))
        return entries

    def record(self, entries: list[Entry], seconds: float) -> None:
        rows = sum([len(entry.run.tokens) for entry in entries])
        if entries[-1].prefill:
            self._costs.record_prefill(rows, seconds)
        else:
            self._costs.record_decoding(len(entries), min(rows - len(entries), DRAFT_ROWS), seconds)

    def _batch_rows(self, taken: int) -> int:
        pause = _PAUSE if self._streaming else _QUIET_PAUSE
        in_time = int(pause / self._costs.prefill_row_seconds)
        least = taken + TILE // 2
        return min(self._rows, TILE * max(in_time // TILE, -(-least // TILE)))

    def _add_guesses(self, entries: list[Entry], rows: int) -> None:
        costs, streams, surest = self._costs, len(entries), 0.0
        for slot, _, _ in entries:
            slot.drafter.follow(slot.job.tokens)
            surest = max(surest, slot.drafter.chance(0))
        if surest < streams / (costs.overhead + streams) / 2:
            return  # as in most steps of prose
        lengths = draft_lengths(
            [entry.slot.drafter for entry in entries],
            [self._most_guesses(entry.slot) for entry in entries],
            rows,
            costs.overhead,
            partial(costs.correction, streams),
        )
        for index, ((slot, run, _), count) in enumerate(zip(entries, lengths, strict=True)):
            if count:
                tokens = [*run.tokens, *slot.drafter.guess(count)]
                entries[index] = Entry(slot, run._replace(tokens=tokens, outputs=1 + count), False)

    def _most_guesses(self, slot: Slot) -> int:
        room = slot.job.limit - len(slot.job.tokens) - 1
        if not self._recurrent:
            return room
        sure = slot.pending == 1 and slot.drafter.chance(0) >= _RECURRENT_CHANCE
        return min(room, FORCED_ROWS // 2) if sure else 0


def _share_prefill(slots: list[Slot], rows: int) -> list[Entry]:
    """Shortest first, so that a short prompt passes a long one. The oldest always gets a part."""
    entries = []
    oldest = slots[0]
    reserved = min(_until_mark(oldest), rows // 4)
    for slot in sorted(slots, key=lambda slot: slot.pending):
        if slot is oldest:
            reserved = 0
        if count := min(_until_mark(slot), rows - reserved):
            entries.append(Entry(slot, _run(slot, count), prefill=True))
            rows -= count
    return entries


def _until_mark(slot: Slot) -> int:
    held = len(slot.cached.tokens)
    return min([slot.pending, *(mark - held for mark in slot.marks if mark > held)])


def _run(slot: Slot, count: int) -> Run:
    tokens, held = slot.job.tokens, len(slot.cached.tokens)
    end = held + count
    return Run(slot.cached.id, held, tokens[held:end], int(end == len(tokens)))
