"""Admission, preemption and the step loop. Requests join and leave between steps.

A running request's sequence holds a prefix of its tokens. One that fits the context alone never
fails for memory, and one that fails costs its neighbours nothing.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from runner.engines.interface import (
    CacheFull,
    Chunk,
    Engine,
    EngineRequest,
    Sample,
    StepPlan,
    check_tokens,
)
from runner.engines.sampling import logprobs
from runner.errors import InvalidRequest
from runner.scheduler.cost_model import CostModel
from runner.scheduler.draft_model import DraftModel
from runner.scheduler.drafter import Drafter
from runner.scheduler.kernels import KernelTuner
from runner.scheduler.planner import MAX_FORCED_TOKENS, Planner, Scheduled, Slot
from runner.scheduler.prefix_cache import (
    KEPT_CHECKPOINTS,
    MAX_CHECKPOINTS,
    PrefixCache,
    PrefixMatch,
    common_length,
    first_output,
    shared_tokens,
)
from runner.scheduler.proposers import NgramProposer, Proposer
from runner.scheduler.tiers.blocks import CacheKey
from runner.scheduler.tiers.offload import Offloader
from runner.scheduler.tiers.restore import Restore
from runner.scheduler.tiers.store import CacheStore

# A shared prefix this long is worth waiting a step for, or a checkpoint.
_WORTH_SHARING = 16
# A request starts only if every running one would have room for this many more tokens.
_HEADROOM = 32
_RESTORE_SECONDS = 0.05  # of each step


class StepReport(NamedTuple):
    prefilled: int  # prompt tokens computed, recomputed ones too
    decoded: int  # requests that had logits to sample from


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        proposer: Callable[[], Proposer] = NgramProposer,
        clock: Callable[[], float] = time.perf_counter,
        store: CacheStore | None = None,
    ) -> None:
        self._engine, self._proposer, self._clock = engine, proposer, clock
        self._capabilities = engine.capabilities
        self._store = store
        self._offloader = Offloader(engine, store, clock) if store else None
        self._restores: dict[Slot, Restore] = {}
        self._cache = PrefixCache(engine, self._offloader)
        self._costs = CostModel(engine.capabilities)
        self._planner = Planner(engine.capabilities, self._costs)
        self._kernels = KernelTuner(engine.capabilities, self._costs)
        draft = DraftModel(engine.draft_model) if engine.draft_model else engine.draft_head
        self._drafter = draft and Drafter(
            draft, engine.capabilities, self._planner, self._costs, clock
        )
        self._plan = StepPlan([])  # the latest
        self._requests: dict[EngineRequest, Slot | None] = {}  # by arrival; None while it waits
        self._preempted: set[EngineRequest] = set()
        self._full = False  # nothing more starts until a request leaves
        self._ahead: list[Scheduled] = []  # executed in the last step, and not yet sampled from

    @property
    def prefill_backlog(self) -> int:
        """Tokens that are still to be prefilled."""
        backlog = 0
        for request, slot in self._requests.items():
            if slot is None or slot.prefilling:
                backlog += slot.pending if slot else len(request.tokens)
        return backlog

    @property
    def waiting(self) -> list[EngineRequest]:
        """The requests that have no slot: not yet admitted, or preempted."""
        return [request for request, slot in self._requests.items() if slot is None]

    @property
    def save_due(self) -> float | None:
        """Seconds until `save_step` has work, or None if all is saved."""
        return self._offloader.due(busy=bool(self._requests)) if self._offloader else None

    def save_step(self) -> None:
        """Copy a little of the idle sequences to the store."""
        if self._offloader:
            self._offloader.step()

    def save_prefix(self, key: CacheKey) -> Future[None]:
        """Done when the store has what the device holds of this text."""
        saved: Future[None] = Future()
        if self._offloader and (cached := self._cache.holder(key)):
            self._offloader.add(cached, saved)
        else:
            saved.set_result(None)
        return saved

    def save_all(self) -> None:
        """Drop all requests, and save what should outlast the worker."""
        for request in list(self._requests):
            self.drop(request)
        if self._offloader and self._store and self._store.persists:
            self._offloader.finish()

    def cached_length(self, key: CacheKey) -> int:
        """How much of a prompt would be reused, from any tier."""
        most = len(key.tokens) - 1
        stored = self._store.match(key, most).length if self._store else 0
        return max(self._cache.match_prefix(key, most).length, stored)

    def add(self, request: EngineRequest) -> None:
        if request.next.done:
            return
        try:
            check_tokens(self._engine, request.tokens, "prompt")
            if request.media and request.media[-1].end == len(request.tokens):
                raise InvalidRequest("the prompt ends in an image; add text after it", "messages")
        except Exception as error:
            return request.fail(error)
        self._requests[request] = None

    def drop(self, request: EngineRequest, keep: bool = True) -> None:
        """Forget a request, if it is still there, and keep its prefix for reuse."""
        if request in self._requests:
            if slot := self._requests.pop(request):
                self._release(slot, keep)
            self._preempted.discard(request)
            self._full = False

    def step(self) -> StepReport:
        """Do one short piece of work: a token or more for each stream, and some prefill."""
        if any(self._runs(item.slot) for item in self._ahead):
            return StepReport(0, self._sample(self._ahead, self._now()))
        self._ahead = []
        if not self._full and None in self._requests.values():
            self._admit()
        prefilled = decoded = 0
        if self._restores:
            self._restore()
        running = [slot for slot in self._running() if not slot.cached.restoring]
        for batch in self._planner.batches(running):
            began = self._now()
            if scheduled := self._execute(batch):
                prefilled += sum(len(s.chunk.tokens) for s in scheduled if s.slot.prefilling)
                if batch[0].request.unscored:
                    self._score(scheduled[0], began)
                else:
                    decoded += self._sample(scheduled, began)
                if self._drafter:
                    self._drafter.follow([slot for slot in batch if self._runs(slot)])
        return StepReport(prefilled, decoded)

    def _now(self) -> float:
        """A clock for the model's own passes, which stands still while a draft runs."""
        return self._clock() - (self._drafter.seconds if self._drafter else 0)

    def _release(self, slot: Slot, keep: bool = True) -> None:
        if self._drafter:
            self._drafter.release(slot)
        self._cache.release(slot.cached, keep)

    def _running(self) -> list[Slot]:
        return [slot for slot in self._requests.values() if slot]

    def _runs(self, slot: Slot) -> bool:
        return self._requests.get(slot.request) is slot

    def _admit(self) -> None:
        for request in self.waiting:
            if not self._has_room(request):
                self._full = True
                return
            match = self._cache.match_prefix(request, first_output(request))
            if not self._awaits_prefix(request, match):
                self._start(request, match)

    def _has_room(self, request: EngineRequest) -> bool:
        capabilities = self._capabilities
        requests = [slot.request for slot in self._running()] + [request]
        if len(requests) > self._engine.slots:
            return False
        tokens = sum(len(other.tokens) + _HEADROOM for other in requests)
        room = capabilities.cache_bytes - len(requests) * capabilities.sequence_bytes
        if capabilities.shares_cells and tokens * capabilities.token_bytes > room:
            tokens -= shared_tokens(requests)
        return len(requests) == 1 or tokens * capabilities.token_bytes <= room

    def _awaits_prefix(self, request: EngineRequest, match: PrefixMatch) -> bool:
        """Whether a running request is about to compute much more of this prompt than is cached."""
        for slot in self._running():
            if slot.prefilling:
                shared = min(common_length(slot.request, request), first_output(request))
                if shared >= match.length + _WORTH_SHARING and shared > slot.computed:
                    if not self._capabilities.trims_anywhere:
                        slot.checkpoint_at.add(shared)
                    return True
        return False

    def _start(self, request: EngineRequest, match: PrefixMatch) -> None:
        cached = self._cache.allocate(request, match)
        proposer = self._proposer()
        if self._drafter:
            proposer = self._drafter.proposer(request, proposer)
        slot = Slot(request, cached, self._engine.sampler(request), proposer)
        self._requests[request] = slot
        self._count_cached(slot, [("device", slot.computed)])
        if self._store and slot.pending > _WORTH_SHARING:
            stored = self._store.match(request, first_output(request))
            if stored.length >= slot.computed + _WORTH_SHARING:
                restore = Restore(self._store, stored, slot.computed)
                self._restores[slot], cached.restoring = restore, True
        if not self._capabilities.trims_anywhere:
            lengths = list(request.checkpoints)
            if self._capabilities.pads or not lengths:  # a padded prefill stops there anyway
                lengths.append(request.prompt_length - 1)
            latest = lengths[KEPT_CHECKPOINTS - MAX_CHECKPOINTS :]
            slot.checkpoint_at = {*lengths[:KEPT_CHECKPOINTS], *latest}
            # Another question may follow the same image.
            slot.checkpoint_at.update(span.end for span in request.media[-1:])
            # Where one prompt has branched off, others will.
            if match.common >= match.length + _WORTH_SHARING:
                slot.checkpoint_at.add(match.common)

    def _count_cached(self, slot: Slot, runs: list[tuple[str, int]]) -> None:
        """`runs` are tiers and their tokens, in order. Only the prompt's that are held count."""
        request = slot.request
        if request in self._preempted:
            return
        left = request.cached_tokens = min(slot.computed, request.prompt_length)
        request.cache_sources = {}
        for tier, count in runs:
            if counted := min(count, left):
                request.cache_sources[tier] = request.cache_sources.get(tier, 0) + counted
                left -= counted

    def _restore(self) -> None:
        """One that ends early costs only a prefill."""
        deadline = time.monotonic() + _RESTORE_SECONDS
        for slot, restore in list(self._restores.items()):
            if not self._runs(slot):
                del self._restores[slot]
            elif restore.advance(self._engine, slot.cached.id, self._cache.evict, deadline):
                del self._restores[slot]
                runs = [("device", slot.computed), *restore.tiers]
                tokens = slot.request.tokens[: restore.length]
                self._cache.end_restore(slot.cached, tokens, restore.complete)
                self._count_cached(slot, runs)

    def _execute(self, batch: list[Slot]) -> list[Scheduled]:
        """Run a batch. For room, give up cached prefixes, then drafts, then the newest requests."""
        speculate = self._capabilities.max_draft_tokens > 0
        while batch := [slot for slot in batch if self._runs(slot)]:
            self._kernels.prepare(batch)
            drafts = speculate and not self._kernels.trying
            if drafts and self._drafter:
                self._drafter.draft(batch)
            scheduled = self._planner.plan(batch, drafts, self._kernels.padding)
            for item in scheduled if self._capabilities.recurrent else ():
                if item.drafted > (self._capabilities.rollback if len(scheduled) == 1 else 0):
                    self._cache.prepare_rollback(item.slot.cached)
            self._plan = self._kernels.plan(scheduled)
            if (ruined := self._try(self._plan)) is not None:
                for slot, chunk, prefill in scheduled:
                    slot.cached.tokens += chunk.tokens
                    if chunk.sequence in ruined:
                        self._fail(slot, ruined[chunk.sequence])
                    elif prefill and slot.computed in slot.checkpoint_at:
                        self._cache.checkpoint(slot.cached)
                return scheduled
            if any(item.drafted for item in scheduled):
                speculate = False
            elif len(scheduled) > 1 and scheduled[0].prefill and self._capabilities.pads:
                batch = batch[:1]  # it may be the padding that does not fit
            else:
                self._preempt()
        return []

    def _try(self, plan: StepPlan) -> dict[int, Exception] | None:
        try:
            return dict(self._cache.execute(plan))
        except CacheFull:
            return None

    def _preempt(self) -> None:
        """The newest request waits again. Its sequence is idle, and loses only what is needed."""
        *older, newest = self._running()
        if not older:
            return self._fail(newest, RuntimeError("the reply does not fit in the KV cache"))
        self._release(newest)
        self._requests[newest.request] = None
        self._preempted.add(newest.request)
        self._full = True

    def _score(self, item: Scheduled, began: float) -> None:
        """Give a request the log probabilities of the prompt's tokens that follow the outputs."""
        slot, request, outputs = item.slot, item.slot.request, item.chunk.outputs
        if not (outputs and self._runs(slot)):
            return
        tokens = request.tokens[slot.computed + 1 - outputs : slot.computed + 1]
        try:
            rows = zip(self._engine.logits(), tokens, strict=True)
            scores = [logprobs(row, token, request.top_logprobs or 0) for row, token in rows]
            if any(math.isnan(score.chosen) for score in scores):
                raise FloatingPointError("the model gave NaN for the prompt")
            request.accept_prompt(scores)
        except Exception as error:
            return self._fail(slot, error)
        self._record([item], self._now() - began)
        if request.next.done:
            self.drop(request)

    def _sample(self, scheduled: list[Scheduled], began: float) -> int:
        """Give each request its tokens from an executed plan. Returns how many had logits."""
        rows, row = [], 0  # each slot, its first output, and the length that this follows
        for slot, chunk, _ in scheduled:
            if chunk.outputs and self._runs(slot):
                rows.append((slot, row, slot.computed - chunk.outputs + 1))
            row += chunk.outputs
        # A request may have forced tokens since a lookahead step was launched.
        due = [(slot, row) for slot, row, length in rows if length == len(slot.request.tokens)]
        lazy = self._engine.sample([(row, slot.sampler) for slot, row in due])
        was_ahead, self._ahead = bool(self._ahead), self._look_ahead(scheduled, len(due))
        samples = list(lazy)
        if was_ahead == bool(self._ahead):  # otherwise the time is that of no pass, or of two
            self._record(scheduled, self._now() - began)
        for item in scheduled:
            item.slot.request.draft_tokens += item.drafted
        for (slot, _), sample in zip(due, samples, strict=True):
            if self._ahead and not isinstance(sample, Exception):
                slot.cached.tokens.append(sample[0])
            self._accept(slot, sample)
        for slot, row, length in rows:
            if self._runs(slot):
                if not self._ahead and length < slot.computed:
                    self._verify_draft(slot, row, length)
                slot.prefilling = slot.pending > MAX_FORCED_TOKENS
                if slot.request.next.done:
                    self.drop(slot.request)
        return len(rows)

    def _accept(self, slot: Slot, sample: Sample | Exception) -> None:
        if isinstance(sample, Exception):
            return self._fail(slot, sample)
        try:
            if forced := slot.request.accept(*sample).forced:
                check_tokens(self._engine, forced, "prompt")
        except Exception as error:
            self._fail(slot, error)

    def _verify_draft(self, slot: Slot, row: int, length: int) -> None:
        """Sample on while the request's tokens are the drafted ones, and roll back the rest."""
        request, held = slot.request, slot.cached.tokens
        while length < len(held) and not request.next.done:
            if request.tokens[length] != held[length]:
                break
            length, row = length + 1, row + 1
            request.accepted_draft_tokens += 1
            if length == len(request.tokens):  # otherwise the next token is forced
                self._accept(slot, *self._engine.sample([(row, slot.sampler)]))
                if not self._runs(slot):
                    return
        self._cache.roll_back(slot.cached, length)

    def _look_ahead(self, scheduled: list[Scheduled], sampled: int) -> list[Scheduled]:
        """Launch the next step on tokens that are still being sampled, to keep the device busy."""
        if not self._capabilities.asynchronous or sampled != len(scheduled):
            return []
        slots = [item.slot for item in scheduled]
        if slots != self._running() or (len(slots) < len(self._requests) and not self._full):
            return []
        for slot, chunk, _ in scheduled:
            request = slot.request
            # Neither a first token nor a last one should wait for another pass.
            urgent = slot.prefilling or len(request.tokens) + 1 >= request.limit
            if urgent or request.guided or chunk.outputs > 1:
                return []
        if any(self._planner.draft_lengths(slots, self._capabilities.max_draft_tokens)):
            return []
        if self._drafter and self._drafter.wanted(slots):
            return []
        ahead = [Scheduled(slot, Chunk(slot.cached.id, slot.computed, [0], 1)) for slot in slots]
        try:
            self._engine.execute(StepPlan([item.chunk for item in ahead], lookahead=True))
        except CacheFull:
            return []
        return ahead

    def _record(self, scheduled: list[Scheduled], seconds: float) -> None:
        chunks = [item.chunk for item in scheduled]
        terms = self._costs.terms(chunks, self._capabilities.pads)
        if chunks[0].media:
            return  # most of the time was the encoder's
        if scheduled[-1].prefill:
            self._costs.record_prefill(terms, seconds, padded=self._plan.padding > 0)
        elif self._kernels.record(seconds):
            drafted = sum([item.drafted for item in scheduled])
            self._costs.record_decode(terms, len(chunks), drafted, seconds)
            if self._drafter:
                self._drafter.settle(seconds if drafted else None)

    def _fail(self, slot: Slot, error: Exception) -> None:
        self.drop(slot.request, keep=False)
        slot.request.fail(error)
