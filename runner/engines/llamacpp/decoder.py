"""Continuous batching: jobs join and leave between steps, and share one pool of KV cells."""

import time
from itertools import pairwise

from runner.engines.interface import Job, StepReport
from runner.engines.llamacpp.batch import FORCED_ROWS, BatchPlanner, Entry, Slot
from runner.engines.llamacpp.context import Context
from runner.engines.llamacpp.costs import StepCosts
from runner.engines.llamacpp.prefixes import (
    CHECKPOINTS_PER_SEQUENCE,
    Match,
    PrefixCache,
    common_length,
)
from runner.engines.sampling import Floats, Sampler

# A shared prefix this long is worth waiting a step for, or a checkpoint.
_WORTH_SHARING = 16
# A job starts only if every running job would have room for this many more tokens.
_HEADROOM = 32


class Decoder:
    def __init__(
        self, context: Context, checkpoint_bytes: int, costs: StepCosts, speculate: bool
    ) -> None:
        self._context = context
        self._cache = PrefixCache(context, checkpoint_bytes)
        self._planner = BatchPlanner(context.rows, costs, context.recurrent)
        self._speculate = speculate
        self._jobs: dict[Job, Slot | None] = {}  # in order of arrival; None while it waits
        self._preempted: set[Job] = set()
        self._full = False  # nothing more starts until a job leaves

    @property
    def prefill_backlog(self) -> int:
        backlog = 0
        for job, slot in self._jobs.items():
            if slot is None or slot.prefilling:
                backlog += slot.pending if slot else len(job.tokens)
        return backlog

    def add(self, job: Job) -> None:
        if not job.next.done:
            self._jobs[job] = None

    def drop(self, job: Job, keep: bool = True) -> None:
        if job in self._jobs:
            if slot := self._jobs.pop(job):
                self._cache.release(slot.cached, keep)
            self._preempted.discard(job)
            self._full = False

    def step(self) -> StepReport:
        if not self._full and None in self._jobs.values():
            self._start_waiting_jobs()
        prefilled = decoded = 0
        for group in self._planner.groups(self._running()):
            entries, logits = self._evaluate(group)
            for slot, run, prefill in entries:
                slot.cached.tokens += run.tokens
                if prefill:
                    prefilled += len(run.tokens)
                    if len(slot.cached.tokens) in slot.marks:
                        self._cache.checkpoint(slot.cached)
                if run.outputs:
                    self._deliver(slot, logits[: run.outputs])
                    logits = logits[run.outputs :]
                    decoded += 1
        return StepReport(prefilled, decoded)

    def _running(self) -> list[Slot]:
        return [slot for slot in self._jobs.values() if slot]

    def _start_waiting_jobs(self) -> None:
        for job in [job for job, slot in self._jobs.items() if slot is None]:
            match = self._cache.match(job.tokens)
            if self._awaits_prefix(job, match):
                continue
            if not self._has_room(job):
                self._full = True
                return
            self._start(job, match)

    def _awaits_prefix(self, job: Job, match: Match) -> bool:
        """Whether a running job is about to compute much more of this prompt than is cached."""
        for slot in self._running():
            if slot.prefilling:
                shared = min(common_length(slot.job.tokens, job.tokens), len(job.tokens) - 1)
                if shared >= match.length + _WORTH_SHARING and shared > len(slot.cached.tokens):
                    if self._context.forgets:
                        slot.marks.add(shared)
                    return True
        return False

    def _has_room(self, job: Job) -> bool:
        texts = [slot.job.tokens for slot in self._running()] + [job.tokens]
        excess = sum(len(text) + _HEADROOM for text in texts) - self._context.cells
        if excess <= 0 or len(texts) == 1:
            return True
        return excess <= sum(common_length(*pair) for pair in pairwise(sorted(texts)))

    def _start(self, job: Job, match: Match) -> None:
        cached = self._cache.claim(job.tokens, job.prompt_length, match)
        slot = self._jobs[job] = Slot(job, cached, Sampler(job))
        if job not in self._preempted:
            job.cached_tokens = min(len(cached.tokens), job.prompt_length)
        if self._context.forgets:
            marks = list(job.checkpoints) or [job.prompt_length - 1]
            slot.marks = {marks[0], *marks[1 - CHECKPOINTS_PER_SEQUENCE :]}
            # Where one prompt has branched off, others will.
            if match.branch >= match.length + _WORTH_SHARING:
                slot.marks.add(match.branch)

    def _evaluate(self, group: list[Slot]) -> tuple[list[Entry], Floats]:
        """Compute a batch. For room, give up idle sequences, then guesses, then the newest jobs."""
        speculate = self._speculate
        while group := [slot for slot in group if self._jobs.get(slot.job) is slot]:
            entries = self._planner.plan(group, speculate)
            began = time.perf_counter()
            runs, outputs = [], 0
            for slot, run, _ in entries:
                runs.append(run)
                outputs += run.outputs
                if run.outputs > 1:
                    self._cache.prepare_rewind(slot.cached)
            if self._context.evaluate(runs):
                logits = self._context.logits(outputs)
                self._planner.record(entries, time.perf_counter() - began)
                return entries, logits
            if not self._cache.evict():
                if not speculate:
                    self._preempt()
                speculate = False
        return [], self._context.logits(0)

    def _preempt(self) -> None:
        """The newest job waits again. Its sequence becomes idle, and loses only what is needed."""
        *older, newest = self._running()
        if not older:
            return self._fail(newest, RuntimeError("the reply does not fit in the KV cache"))
        self._cache.release(newest.cached)
        self._jobs[newest.job] = None
        self._preempted.add(newest.job)
        self._full = True

    def _deliver(self, slot: Slot, logits: Floats) -> None:
        """Sample from each row whose tokens the job has turned out to hold, and drop the rest."""
        job, held = slot.job, slot.cached.tokens
        length = len(held) - len(logits)
        for row in range(len(logits)):
            if job.tokens[length] != held[length]:
                break
            length += 1
            if length == len(job.tokens):  # otherwise the next token is forced
                try:
                    sampled = slot.sampler.sample(logits[row])
                except Exception as error:
                    return self._fail(slot, error)
                if job.accept(*sampled).done:
                    break
        if len(logits) > 1:
            self._cache.rewind(slot.cached, length)
        slot.prefilling = slot.pending > FORCED_ROWS
        if job.next.done:
            self.drop(job)

    def _fail(self, slot: Slot, error: Exception) -> None:
        self.drop(slot.job, keep=False)
        slot.job.fail(error)
