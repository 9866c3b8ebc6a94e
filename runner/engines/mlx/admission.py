"""Which sequences hold cache memory, and what each can reuse when it starts."""

from runner.engines.mlx.batch import Batch
from runner.engines.mlx.model import Model
from runner.engines.mlx.prefixes import Entry, Prefixes, shared_length
from runner.engines.mlx.sequence import Sequence

_WORTH_SHARING = 16  # tokens, below which a prefix earns neither a wait nor a checkpoint
_HEADROOM = 64  # tokens that all must have room to grow by before another starts


class Admission:
    def __init__(self, model: Model, batch: Batch, cache_bytes: int) -> None:
        self._model, self._batch, self._cache_bytes = model, batch, cache_bytes
        self._prefixes = Prefixes()
        self.waiting: list[Sequence] = []
        self.active: list[Sequence] = []  # oldest first

    def admit(self) -> None:
        """Start waiting sequences in order, for as long as they fit."""
        for sequence in list(self.waiting):
            if self.active and self._need([*self.active, sequence], _HEADROOM) > self._cache_bytes:
                break
            self._start(sequence)
        self._evict()

    def make_room(self) -> None:
        """Preempt the youngest sequences until the rest fit."""
        while self._need(self.active) > self._cache_bytes and len(self.active) > 1:
            sequence = self.active[-1]
            if sequence in self._batch:
                self._batch.release([sequence])
            self.retire(sequence)
            if not sequence.ended:
                sequence.restart()
                self.waiting.insert(0, sequence)

    def retire_ended(self) -> None:
        for sequence in [s for s in self.active if s.ended]:
            self.retire(sequence)

    def retire(self, sequence: Sequence) -> None:
        """Keep an active sequence's cache for reuse. It must have left the batch."""
        self.active.remove(sequence)
        if sequence.state.length and not sequence.failed:
            self._prefixes.keep(sequence.job.tokens, sequence.state)
            self._evict()

    def _evict(self) -> None:
        """Fit what is only kept for reuse into the room that active sequences leave."""
        room = self._cache_bytes - self._need(self.active)
        states, size = [sequence.state for sequence in self.active], self._model.footprint.fixed
        count = sum(len(state.checkpoints) for state in states)
        while count and count * size > room:
            max(states, key=lambda state: len(state.checkpoints)).drop_checkpoint()
            count -= 1
        self._prefixes.shrink(room - count * size)

    def _need(self, sequences: list[Sequence], growth: int = 0) -> int:
        """In a batch, every row is padded to the longest."""
        longest = max((len(sequence.job.tokens) for sequence in sequences), default=0)
        return len(sequences) * self._model.footprint.at(longest + growth)

    def _start(self, sequence: Sequence) -> None:
        """Branch off the longest prefix, unless another sequence is about to compute more of it."""
        job = sequence.job
        wanted = sequence.ids[:-1]  # the last token is always computed, for its logits
        sources: list[Entry | Sequence] = [*reversed(self._prefixes.entries), *self.active]
        shared = {source: shared_length(wanted, source.ids) for source in sources}
        reach = {source: source.state.reach(length) for source, length in shared.items()}
        reused = max(reach.values(), default=0)
        for other in self.active:
            to_come = shared[other] - max(reused, other.state.length)
            if to_come >= (1 if shared[other] in other.stops else _WORTH_SHARING):
                other.stops.add(shared[other])
                return
        if reused:
            source = max(reach, key=reach.__getitem__)
            state = source.state
            if isinstance(source, Entry):
                self._prefixes.touch(source)
            elif source in self._batch:
                state = self._batch.view(source)
            sequence.state = state.branch(reused)
        sequence.stops = {*job.checkpoints, job.prompt_length - 1}
        # Where one prompt has left another, a third is likely to.
        if (fork := max(shared.values(), default=0)) >= reused + _WORTH_SHARING:
            sequence.stops.add(fork)
        if not sequence.started:
            sequence.started, job.cached_tokens = True, min(reused, job.prompt_length)
        self.waiting.remove(sequence)
        self.active.append(sequence)
