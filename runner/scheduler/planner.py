"""What goes into each step: decoding first, then a chunk of prefill or draft tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runner.engines.interface import Capabilities, Chunk, EngineRequest, MediaSpan
from runner.scheduler.cost_model import CostModel
from runner.scheduler.prefix_cache import CachedSequence, common_length, first_output
from runner.scheduler.proposers import Proposer, draft_lengths, expected_tokens

# Forced tokens up to this many are decoded. More count as prefill.
MAX_FORCED_TOKENS = 32
# Prompt tokens that give logits in one step. Each takes a vocabulary's worth of memory.
_MAX_SCORED_TOKENS = 64
# While streams wait, each waiting prompt may delay them by this many seconds or decoding steps.
_PAUSE, _PAUSE_STEPS, _MAX_PAUSES = 0.1, 4, 8
# With no stream waiting, a step takes this long, or longer if that amortizes its fixed cost.
_IDLE_SECONDS, _MAX_IDLE_SECONDS, _IDLE_AMORTIZATION = 2.0, 8.0, 16
# One chunk in so many is halved: steps of one size cannot tell the fixed cost from a token's.
_EXPLORE_EVERY = 16
# In a mixed batch, a whole tile of tokens attends to each stream's context. Past this many tokens
# of that, a second batch is cheaper.
_MIXED_CONTEXT = 512
# Chunks that share a padded step save a pass each, but have their caches copied in and out.
_MAX_SHARED_CHUNK, _MAX_PADDING, _COPIES = 128, 16, 8
# A recurrent model is checkpointed before a draft, and recomputes it after a rejection.
_RECURRENT_CHANCE = 0.9


@dataclass(eq=False)
class Slot:
    """A request that has a sequence in the KV cache."""

    request: EngineRequest
    cached: CachedSequence
    sampler: Any
    proposer: Proposer
    checkpoint_at: set[int] = field(default_factory=set)
    prefilling: bool = True

    @property
    def computed(self) -> int:
        return len(self.cached.tokens)

    @property
    def pending(self) -> int:
        return len(self.request.tokens) - len(self.cached.tokens)


class Scheduled(NamedTuple):
    slot: Slot
    chunk: Chunk
    prefill: bool = False

    @property
    def drafted(self) -> int:
        return 0 if self.prefill else max(self.chunk.outputs - 1, 0)


class Planner:
    def __init__(self, capabilities: Capabilities, costs: CostModel) -> None:
        self._capabilities = capabilities
        self._costs = costs
        self._pauses = 0  # prompts that this step prefills, if a stream waits on it
        self._prefill_steps = self._media_steps = self._scoring_steps = 0
        self._grouped: tuple[list[Slot], list[list[Slot]]] = [], []

    def batches(self, slots: list[Slot]) -> Iterator[list[Slot]]:
        """Divide the slots among forward passes. Run each batch before asking for the next."""
        if scoring := [slot for slot in slots if slot.request.unscored]:
            # Their logits fill a pass, so these prompts take turns.
            slots = [slot for slot in slots if not slot.request.unscored]
            self._pauses = int(bool(slots))
            yield [scoring[self._scoring_steps % len(scoring)]]
            self._scoring_steps += 1
        prefilling = [slot for slot in slots if slot.prefilling]
        if at_media := [slot for slot in prefilling if _media_at(slot)]:
            # Encoding takes long, so a step does one span, and prompts with images take turns.
            yield [at_media[self._media_steps % len(at_media)]]
            self._media_steps += 1
            slots = [slot for slot in slots if not _media_at(slot)]
            prefilling = [slot for slot in slots if slot.prefilling]
        self._prefill_steps += bool(prefilling)
        self._pauses = min(len(prefilling), _MAX_PAUSES) if len(prefilling) < len(slots) else 0
        if self._capabilities.pads:
            yield [slot for slot in prefilling if slot.pending > 1]
            ready = [s for s in slots if not s.prefilling or (s.pending == 1 and not _media_at(s))]
            yield from self._by_length(ready)
        elif self._pauses:
            decoding = [slot for slot in slots if not slot.prefilling]
            prompt = prefilling[0].cached
            unshared = sum(slot.computed - common_length(slot.cached, prompt) for slot in decoding)
            yield from [slots] if unshared <= _MIXED_CONTEXT else [prefilling, decoding]
        else:
            yield slots

    def plan(self, batch: list[Slot], speculate: bool, free: int = 0) -> list[Scheduled]:
        """`batch` is in order of arrival. So many `free` rows would be padding otherwise."""
        if batch[0].prefilling and (span := _media_at(batch[0])):
            return [Scheduled(batch[0], _chunk(batch[0], span.end - span.start, span), True)]
        if batch[0].request.unscored:
            return [Scheduled(batch[0], self._scored_chunk(batch[0]), True)]
        scheduled: list[Scheduled] = []
        prefilling: list[Slot] = []
        spare = self._capabilities.batch_size - len(batch)
        if self._capabilities.pads:
            if batch[0].prefilling and batch[0].pending > 1:
                return self._padded_prefill(batch)
            if len(batch) > 1 or batch[0].prefilling:
                return [Scheduled(slot, _chunk(slot, 1)) for slot in batch]
        for slot in batch:
            if slot.prefilling or (pending := slot.pending) > spare + 1:
                prefilling.append(slot)
            else:
                scheduled.append(Scheduled(slot, _chunk(slot, pending)))
                spare -= pending - 1
        if prefilling:
            taken = sum(len(item.chunk.tokens) for item in scheduled)
            scheduled += _share_prefill(prefilling, self._token_budget(prefilling, taken) - taken)
        elif speculate:
            for index, count in enumerate(self.draft_lengths(batch, spare, free)):
                if count:
                    slot, chunk, _ = scheduled[index]
                    tokens = chunk.tokens + slot.proposer.propose(count)
                    scheduled[index] = Scheduled(
                        slot, chunk._replace(tokens=tokens, outputs=1 + count)
                    )
        return scheduled

    def can_draft(self, batch: list[Slot]) -> bool:
        padded = self._capabilities.pads and len(batch) > 1
        return self._costs.has_baseline(len(batch)) and not padded

    def outlook(self, batch: list[Slot]) -> tuple[float, float]:
        """The tokens to expect of a step with what is proposed now, and its relative cost."""
        lengths = self.draft_lengths(batch, self._capabilities.max_draft_tokens)
        accepted = sum(map(expected_tokens, [slot.proposer for slot in batch], lengths))
        return len(batch) + accepted, self._costs.draft_cost(len(batch), sum(lengths))

    def draft_lengths(self, batch: list[Slot], budget: int, free: int = 0) -> list[int]:
        if not self.can_draft(batch):
            return []
        for slot in batch:
            slot.proposer.update(slot.request.tokens)
        if not any(slot.proposer.chance(0) for slot in batch):
            return []  # as in most steps of prose
        return draft_lengths(
            [slot.proposer for slot in batch],
            [self.draft_limit(batch, slot) for slot in batch],
            min(budget, self._capabilities.max_draft_tokens),
            lambda drafted: self._costs.draft_cost(len(batch), drafted if drafted > free else 0),
        )

    def draft_limit(self, batch: list[Slot], slot: Slot) -> int:
        room = slot.request.limit - len(slot.request.tokens) - 1
        if not self._capabilities.recurrent:
            return room
        most = MAX_FORCED_TOKENS // 2
        likely = next((n for n in range(most) if slot.proposer.chance(n) < _RECURRENT_CHANCE), most)
        undoable = self._capabilities.rollback if len(batch) == 1 else 0
        return min(room, max(likely, undoable)) if slot.pending <= 1 else 0

    def _token_budget(self, prefilling: list[Slot], taken: int = 0) -> int:
        """The size of a step with prefill, of which `taken` tokens decode."""
        tile, most = self._capabilities.tile, self._capabilities.batch_size
        fixed, per_token = self._costs.prefill.at(max(slot.computed for slot in prefilling))
        if self._pauses:
            seconds = self._pauses * max(_PAUSE, _PAUSE_STEPS * sum(self._costs.decode.at(0)))
        else:
            efficient = fixed + self._capabilities.efficient_chunk * per_token
            amortized = (
                max(_IDLE_AMORTIZATION * fixed, efficient) if self._costs.prefill.count else 0
            )
            seconds = max(_IDLE_SECONDS, min(amortized, _MAX_IDLE_SECONDS))
        # Where the fixed cost is most of a step, a smaller chunk would hardly shorten the pause.
        budget = min(round(max(seconds - fixed, fixed) / per_token), most)
        if self._prefill_steps % _EXPLORE_EVERY == 3:
            budget //= 2
        tiles = max(budget // tile, -(-(taken + (tile + 1) // 2) // tile))
        return min(most, tile * tiles)

    def _scored_chunk(self, slot: Slot) -> Chunk:
        """It stops before the prompt's last token, whose logits are for sampling."""
        left = slot.request.prompt_length - 1 - slot.computed
        count = min(left, _until_break(slot), self._token_budget([slot]), _MAX_SCORED_TOKENS)
        outputs = max(0, slot.computed + count - first_output(slot.request))
        return _chunk(slot, count)._replace(outputs=outputs)

    def _padded_prefill(self, slots: list[Slot]) -> list[Scheduled]:
        """The oldest prompt and the shortest take turns, and short chunks share the pass."""
        budget = self._token_budget(slots)
        first = slots[0] if self._prefill_steps % 2 else min(slots, key=lambda slot: slot.pending)
        wanted = {slot: min(_until_break(slot), slot.pending - 1) for slot in slots}
        counts = {first: min(wanted[first], budget)}
        # Some recurrent layers would take padding for text.
        padding = 0 if self._capabilities.recurrent else _MAX_PADDING
        for slot in slots if self._shares_well(first, counts[first]) else ():
            sizes = [wanted[slot], *counts.values()]
            padded = max(sizes) * len(sizes)
            fits = padded <= budget and padded - sum(sizes) <= padding * len(counts)
            if slot is not first and fits and self._shares_well(slot, wanted[slot]):
                counts[slot] = wanted[slot]
        return [Scheduled(slot, _chunk(slot, count), True) for slot, count in counts.items()]

    def _shares_well(self, slot: Slot, count: int) -> bool:
        copied = _COPIES * self._capabilities.token_bytes * slot.computed
        return count <= _MAX_SHARED_CHUNK and copied < self._capabilities.weight_bytes

    def _by_length(self, slots: list[Slot]) -> list[list[Slot]]:
        """Decode unlike lengths apart, so that a long sequence does not pad the short ones."""
        if slots == self._grouped[0]:  # all grow alike, and regrouping copies their caches
            return self._grouped[1]
        capabilities, decode = self._capabilities, self._costs.decode
        per_cached = sum(decode.at(1)) - sum(decode.at(0))
        used = sum(
            capabilities.sequence_bytes + capabilities.token_bytes * s.computed for s in slots
        )
        spare = max(0, capabilities.cache_bytes - used) // 2
        groups: list[list[Slot]] = []
        padding = 0
        for slot in sorted(slots, key=lambda slot: -slot.computed):
            more = groups[-1][0].computed - slot.computed if groups else 0
            padding += more
            cheap = padding * per_cached <= decode.at(0)[0] / 2  # than half of another pass
            # mlx-lm cannot add an empty cache to a batch.
            if groups and slot.computed and cheap and more * capabilities.token_bytes <= spare:
                groups[-1].append(slot)
                spare -= more * capabilities.token_bytes
            else:
                groups.append([slot])
                padding = 0
        groups = [sorted(group, key=slots.index) for group in reversed(groups)]
        self._grouped = slots if all(slot.computed for slot in slots) else [], groups
        return groups


def _share_prefill(slots: list[Slot], budget: int) -> list[Scheduled]:
    """Shortest first, so that a short prompt passes a long one. The oldest always gets a part."""
    scheduled = []
    oldest = slots[0]
    reserved = min(_until_break(oldest), budget // 4)
    for slot in sorted(slots, key=lambda slot: slot.pending):
        if slot is oldest:
            reserved = 0
        if count := min(_until_break(slot), budget - reserved):
            scheduled.append(Scheduled(slot, _chunk(slot, count), prefill=True))
            budget -= count
    return scheduled


def _until_break(slot: Slot) -> int:
    """The tokens of text before the next checkpoint or media span."""
    start = slot.computed
    breaks = [*slot.checkpoint_at, *(span.start for span in slot.request.media)]
    return min([slot.pending, *(at - start for at in breaks if at > start)])


def _media_at(slot: Slot) -> MediaSpan | None:
    return next((span for span in slot.request.media if span.start == slot.computed), None)


def _chunk(slot: Slot, count: int, media: MediaSpan | None = None) -> Chunk:
    tokens, start = slot.request.tokens, len(slot.cached.tokens)
    end = start + count
    return Chunk(slot.cached.id, start, tokens[start:end], int(end == len(tokens)), media)
