"""The sequences in the KV cache, running or idle, and the reuse of their prefixes.

Two texts share a prefix only if their salts, tokens and media all agree, and never part of a
media span. An idle sequence stays until its memory or its id is needed, and is copied to the lower
tiers before then.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from runner.engines.interface import (
    CacheFull,
    Checkpoint,
    Engine,
    EngineRequest,
    MediaSpan,
    StepPlan,
    outside_media,
)
from runner.scheduler.tiers.blocks import CacheKey
from runner.scheduler.tiers.offload import Offloader

MAX_CHECKPOINTS = 8  # for each sequence
# The first ones usually end the system prompt, which other conversations share.
KEPT_CHECKPOINTS = 2
_MIN_EVICTED = 128  # tokens


@dataclass(eq=False)
class CachedSequence:
    id: int
    tokens: list[int] = field(default_factory=list)
    media: Sequence[MediaSpan] = ()
    cache_salt: str = ""
    prompt_length: int = 0
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)  # by length; forks share them
    before_draft: dict[int, Checkpoint] = field(default_factory=dict)
    restoring: bool = False  # the engine holds more than `tokens`, and can only import or free it


class PrefixMatch(NamedTuple):
    source: CachedSequence | None = None
    length: int = 0  # what can be reused
    common: int = 0  # the longest common prefix, which is longer if it cannot be trimmed to


def common_length(first: CacheKey, second: CacheKey) -> int:
    if first.cache_salt != second.cache_salt:
        return 0
    one, other = first.tokens, second.tokens
    length, end = 0, min(len(one), len(other))
    for stride in (1024, 32, 1):
        while (stop := length + stride) <= end and one[length:stop] == other[length:stop]:
            length = stop
    differing = {*first.media} ^ {*second.media}
    return outside_media(first.media, min([length, *(span.start for span in differing)]))


def first_output(request: EngineRequest) -> int:
    """The index of the first token that must give logits, and so cannot come from a cache."""
    return (
        request.prompt_length - request.unscored if request.unscored else len(request.tokens)
    ) - 1


def shared_tokens(texts: Sequence[CacheKey]) -> int:
    """How many tokens are saved if each prefix is held once."""
    ordered = sorted(texts, key=lambda text: (text.cache_salt, text.tokens))
    return sum(common_length(*pair) for pair in pairwise(ordered))


class PrefixCache:
    def __init__(self, engine: Engine, offloader: Offloader | None = None) -> None:
        self._engine, self._offloader = engine, offloader
        self._capabilities = engine.capabilities
        self._free_ids = list(reversed(range(engine.capabilities.sequences)))
        self._idle: list[CachedSequence] = []  # least recently used first
        self._running: list[CachedSequence] = []

    def holder(self, key: CacheKey) -> CachedSequence | None:
        """The sequence that shares the most with a text."""
        shared = {cached: common_length(cached, key) for cached in self._idle + self._running}
        usable = [cached for cached in shared if shared[cached] and not cached.restoring]
        return max(usable, key=shared.__getitem__, default=None)

    def match_prefix(self, request: CacheKey, most: int) -> PrefixMatch:
        """Find the longest reusable prefix, of at `most` so many tokens."""
        best, best_rank, longest = PrefixMatch(), (0, False), 0
        for cached in self._idle + self._running:
            common = min(common_length(cached, request), most)
            longest = max(longest, common)
            length = self._reusable(cached, common)
            if length and (rank := (length, self._supersedes(request, cached))) > best_rank:
                best, best_rank = PrefixMatch(cached, length), rank
        return best._replace(common=longest)

    def allocate(
        self, request: EngineRequest | CachedSequence, match: PrefixMatch
    ) -> CachedSequence:
        """Start a sequence that holds the matched prefix."""
        source = match.source
        others = [idle for idle in self._idle if idle is not source]
        superseded = source and self._supersedes(request, source)
        if source and (superseded or not (self._free_ids or others)):
            if self._offloader:
                if not superseded:
                    self._offloader.evict(source, match.length)
                self._offloader.forget(source)
            self._idle.remove(source)
            cached = source
        else:
            if source in self._idle:
                self._idle = [*others, source]
            if not self._free_ids:
                self._evict(others[0], 0)
            cached = CachedSequence(self._free_ids.pop())
        while source:
            self._fork(source, cached, match.length)
            # A fork may have to copy, and so need room.
            if cached.tokens or source is cached or not self._idle or self._idle[0] is source:
                break
            self.evict()
        cached.media = [replace(span, data=None) for span in request.media]
        cached.cache_salt = request.cache_salt
        cached.prompt_length = request.prompt_length
        self._running.append(cached)
        return cached

    def release(self, cached: CachedSequence, keep: bool = True) -> None:
        self._running.remove(cached)
        self._idle.append(cached)
        cached.before_draft = {}
        if not keep or not cached.tokens or cached.restoring:
            self._free(cached)
        elif self._offloader:
            self._offloader.add(cached)

    def end_restore(self, cached: CachedSequence, tokens: list[int], complete: bool) -> None:
        """`tokens` are those that the engine now holds."""
        cached.tokens, cached.restoring = tokens, False
        if self._capabilities.trims_anywhere:
            if (length := outside_media(cached.media, len(tokens))) < len(tokens):
                self._fork(cached, cached, length)
        elif complete:
            self.checkpoint(cached)
        else:
            self._engine.free(cached.id)
            cached.tokens, cached.checkpoints = [], {}

    def execute(self, plan: StepPlan) -> Mapping[int, Exception]:
        """Run a plan, and evict what it needs room for. Raises CacheFull."""
        while True:
            try:
                return self._engine.execute(plan)
            except CacheFull:
                if not self.evict():
                    raise

    def evict(self) -> bool:
        """Free some memory, if any can be: first the tail of the least recently used prefix."""
        if not self._idle:
            return self._capabilities.checkpoint_bytes is None and self._evict_checkpoint()
        cached = self._idle[0]
        length = len(cached.tokens)
        kept = self._reusable(cached, max(0, length - max(_MIN_EVICTED, length // 8)))
        self._evict(cached, kept)
        return True

    def prepare_rollback(self, cached: CachedSequence) -> None:
        """Draft tokens are about to follow, which the engine could not trim."""
        cached.before_draft = {len(cached.tokens): self._engine.checkpoint(cached.id)}

    def roll_back(self, cached: CachedSequence, length: int) -> None:
        """Take back rejected draft tokens. A checkpoint lies before all of them."""
        if length < len(cached.tokens) and self._capabilities.rollback and not cached.before_draft:
            self._engine.fork(cached.id, cached.id, length)
            del cached.tokens[length:]
        elif length < len(cached.tokens):
            lasting = cached.checkpoints
            cached.checkpoints = cached.before_draft | lasting
            self._fork(cached, cached, self._reusable(cached, length))
            cached.checkpoints = {n: kept for n, kept in lasting.items() if n <= len(cached.tokens)}
        cached.before_draft = {}

    def checkpoint(self, cached: CachedSequence) -> None:
        """Make the sequence's present length one that it can be trimmed to."""
        cached.checkpoints[len(cached.tokens)] = self._engine.checkpoint(cached.id)
        if len(cached.checkpoints) > MAX_CHECKPOINTS:
            del cached.checkpoints[sorted(cached.checkpoints)[KEPT_CHECKPOINTS]]
        if (bound := self._capabilities.checkpoint_bytes) is not None:
            while self._checkpoint_bytes() > bound:
                self._evict_checkpoint()

    def _evict(self, cached: CachedSequence, kept: int) -> None:
        if self._offloader:
            self._offloader.evict(cached, kept)
        if kept:
            self._fork(cached, cached, kept)
        if not (kept and cached.tokens):
            self._free(cached)

    def _evict_checkpoint(self) -> bool:
        for cached in self._idle + self._running:
            if cached.checkpoints:
                del cached.checkpoints[min(cached.checkpoints)]
                return True
        return False

    def _checkpoint_bytes(self) -> int:
        holders = self._idle + self._running
        return sum({id(c): c.nbytes for h in holders for c in h.checkpoints.values()}.values())

    def _reusable(self, cached: CachedSequence, length: int) -> int:
        if cached.restoring:
            return 0
        length = outside_media(cached.media, length)
        if length >= self._engine.min_length(cached.id, len(cached.tokens)):
            return length
        return max((saved for saved in cached.checkpoints if saved <= length), default=0)

    def _supersedes(self, request: CacheKey, cached: CachedSequence) -> bool:
        """A prompt that holds all of an idle one is its next turn, and the old tail is dead."""
        length = min(cached.prompt_length, len(cached.tokens))
        return cached in self._idle and common_length(cached, request) >= length

    def _fork(self, source: CachedSequence, target: CachedSequence, length: int) -> None:
        """Make `target`, which may be `source`, hold its first `length` tokens, or else none."""
        restores = 0 < length < self._engine.min_length(source.id, len(source.tokens))
        checkpoint = source.checkpoints[length] if restores else None
        if not self._engine.fork(source.id, target.id, length, checkpoint):
            length = 0
        if target is source:
            del target.tokens[length:]
        else:
            target.tokens = source.tokens[:length]
        target.checkpoints = {n: kept for n, kept in source.checkpoints.items() if n <= length}

    def _free(self, cached: CachedSequence) -> None:
        if self._offloader:
            self._offloader.forget(cached)
        self._idle.remove(cached)
        self._engine.free(cached.id)
        self._free_ids.append(cached.id)
