"""The sequences in the KV cache, running or idle, and the reuse of their prefixes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from runner.engines.llamacpp.context import Context, State

CHECKPOINTS_PER_SEQUENCE = 4
_LEAST_EVICTED = 128  # tokens


@dataclass(eq=False)
class Cached:
    """One sequence of the KV cache."""

    id: int
    tokens: list[int] = field(default_factory=list)
    prompt_length: int = 0
    # By length, for a model that forgets. Sequences that branch share these arrays.
    checkpoints: dict[int, State] = field(default_factory=dict)
    before_guesses: dict[int, State] = field(default_factory=dict)


class Match(NamedTuple):
    source: Cached | None = None
    length: int = 0  # what can be reused
    branch: int = 0  # the longest common prefix, which is longer if its state was forgotten


def common_length(first: list[int], second: list[int]) -> int:
    length, end = 0, min(len(first), len(second))
    for stride in (1024, 32, 1):
        while (stop := length + stride) <= end and first[length:stop] == second[length:stop]:
            length = stop
    return length


class PrefixCache:
    def __init__(self, context: Context, checkpoint_bytes: int) -> None:
        self._context = context
        self._checkpoint_bytes = checkpoint_bytes
        self._free = list(reversed(range(context.sequences)))
        self._idle: list[Cached] = []  # least recently used first
        self._busy: list[Cached] = []

    def match(self, tokens: list[int]) -> Match:
        """Find the longest reusable prefix. The last token is left out, as it must give logits."""
        best, best_rank, branch = Match(), (0, False), 0
        for cached in self._idle + self._busy:
            common = min(common_length(cached.tokens, tokens), len(tokens) - 1)
            branch = max(branch, common)
            length = self._reusable(cached, common)
            if length and (rank := (length, self._supersedes(tokens, cached))) > best_rank:
                best, best_rank = Match(cached, length), rank
        return best._replace(branch=branch)

    def claim(self, tokens: list[int], prompt_length: int, match: Match) -> Cached:
        """Start a sequence that holds the matched prefix."""
        source = match.source
        if source and (self._supersedes(tokens, source) or not self._can_spare_id(source)):
            self._idle.remove(source)
            cached = source
        else:
            if not self._free:
                self._forget(next(idle for idle in self._idle if idle is not source))
            cached = Cached(self._free.pop())
        if source:
            self._branch(source, cached, match.length)
        cached.prompt_length = prompt_length
        self._busy.append(cached)
        return cached

    def release(self, cached: Cached, keep: bool = True) -> None:
        self._busy.remove(cached)
        self._idle.append(cached)
        if not keep or not cached.tokens:
            self._forget(cached)

    def evict(self) -> bool:
        """Free cells of the least recently used idle sequence, if there is one: its tail first."""
        if not self._idle:
            return False
        cached = self._idle[0]
        length = len(cached.tokens)
        if kept := self._reusable(cached, max(0, length - max(_LEAST_EVICTED, length // 8))):
            self._branch(cached, cached, kept)
        if not (kept and cached.tokens):
            self._forget(cached)
        return True

    def prepare_rewind(self, cached: Cached) -> None:
        """Guesses are about to follow."""
        if self._context.recurrent:
            cached.before_guesses = {len(cached.tokens): self._context.save(cached.id)}

    def rewind(self, cached: Cached, length: int) -> None:
        """Take back wrong guesses. A model that forgets may have to go back further."""
        if length < len(cached.tokens):
            lasting = cached.checkpoints
            cached.checkpoints = cached.before_guesses | lasting
            self._branch(cached, cached, self._reusable(cached, length))
            cached.checkpoints = {
                n: saved for n, saved in lasting.items() if n <= len(cached.tokens)
            }
        cached.before_guesses = {}

    def checkpoint(self, cached: Cached) -> None:
        """Make the sequence's present length a place that it can return to."""
        cached.checkpoints[len(cached.tokens)] = self._context.save(cached.id)
        if len(cached.checkpoints) > CHECKPOINTS_PER_SEQUENCE:
            # The first usually ends the system prompt, which other conversations share.
            del cached.checkpoints[sorted(cached.checkpoints)[1]]
        for holder in self._idle + self._busy:
            while holder.checkpoints and self._checkpoints_size() > self._checkpoint_bytes:
                del holder.checkpoints[min(holder.checkpoints)]

    def _checkpoints_size(self) -> int:
        holders = self._idle + self._busy
        return sum({id(s): s.nbytes for h in holders for s in h.checkpoints.values()}.values())

    def _reusable(self, cached: Cached, common: int) -> int:
        if common >= self._context.shortest_rewind(cached.id, len(cached.tokens)):
            return common
        return max((length for length in cached.checkpoints if length <= common), default=0)

    def _supersedes(self, tokens: list[int], cached: Cached) -> bool:
        """A prompt that holds all of an idle one is its next turn, and the old tail is dead."""
        length = min(cached.prompt_length, len(cached.tokens))
        return cached in self._idle and tokens[:length] == cached.tokens[:length]

    def _can_spare_id(self, source: Cached) -> bool:
        return bool(self._free) or any(idle is not source for idle in self._idle)

    def _branch(self, source: Cached, target: Cached, length: int) -> None:
        """Make `target`, which may be `source`, hold its first `length` tokens, or else none."""
        context = self._context
        forgotten = 0 < length < context.shortest_rewind(source.id, len(source.tokens))
        state = source.checkpoints[length] if forgotten else None
        if target is not source:
            context.share(source.id, target.id, length)
            target.tokens = source.tokens[:length]
            if context.window and state is None:
                # llama.cpp never recycles a shared cell, so each sequence needs its own window.
                state = context.save(target.id)
        # In this order, because a recurrent state refuses to be cut but not to be replaced.
        if state is not None and not context.restore(target.id, state):
            length = 0
        context.truncate(target.id, length)
        del target.tokens[length:]
        target.checkpoints = {n: saved for n, saved in source.checkpoints.items() if n <= length}

    def _forget(self, cached: Cached) -> None:
        self._idle.remove(cached)
        self._context.truncate(cached.id, 0)
        self._free.append(cached.id)
