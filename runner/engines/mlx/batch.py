"""Decoding many sequences at once, on mlx-lm's BatchGenerator.

The generator runs one token ahead: a step feeds it the token sampled in the last step, and samples
the next before the host has seen the first. A job that steers has to see that token in between.
"""

import sys

import mlx.core as mx

from runner.engines.mlx.library import BatchGenerator
from runner.engines.mlx.model import Model
from runner.engines.mlx.sequence import Draw, Sequence
from runner.engines.mlx.state import State


class _Row:
    """One sequence's sampler in the generator. It never raises: that would cost others a token."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.uid = -1
        self.overruled = False  # the job steered after all, so the token ahead is not its next
        self._fresh = True
        self._logits: mx.array | None = None
        self._due: Draw | None = None  # fed to the model, and not yet given to the job
        self._ahead: Draw | None = None  # sampled, and not yet fed
        self._input = mx.array([0])

    def keep_logits(self, _context: mx.array, logits: mx.array) -> mx.array:
        """A sampler gets log probabilities, but the repetition penalty depends on logits' signs."""
        self._logits = logits
        return logits

    def __call__(self, logprobs: mx.array) -> mx.array:
        self.sequence.state.length += 1
        try:
            self._input = self._choose((logprobs if self._logits is None else self._logits)[0])
        except Exception as error:
            self.sequence.fail(error)
        return self._input

    def _choose(self, logits: mx.array) -> mx.array:
        sequence, job = self.sequence, self.sequence.job
        self._due, self._ahead = self._ahead, None
        if self._due and (job.steers or job.next.mask is not None):
            due, self._due = self._due, None
            sequence.deliver(due)
        if sequence.ended:
            return self._input
        if sequence.state.length < len(job.tokens):
            # A forced token takes a step: leaving the batch to skip ahead would copy all of it.
            return mx.array([job.tokens[sequence.state.length]])
        self._ahead = sequence.draw(logits, self._input if self._due else None)
        return mx.maximum(self._ahead.token, 0)[None]

    def deliver(self) -> None:
        """Give the job what the step has made."""
        sequence, job = self.sequence, self.sequence.job
        if (due := self._due) and not sequence.ended:
            self._due = None
            sequence.deliver(due)
            self.overruled = bool(job.next.forced) or job.next.mask is not None
        # Neither a first token nor a last one should wait for another pass.
        urgent = self._fresh or len(job.tokens) + 1 >= job.limit
        self._fresh = False
        if urgent and self._ahead and not (self.overruled or sequence.ended):
            ahead, self._ahead = self._ahead, None
            sequence.deliver(ahead)

    def settle(self) -> None:
        """Use up the logits that ran ahead, since they are lost on leaving the batch."""
        sequence = self.sequence
        if self._ahead and not sequence.ended and len(sequence.job.tokens) == sequence.state.length:
            sequence.deliver(sequence.draw(self._ahead.logits))


class Batch:
    def __init__(self, model: Model, slots: int) -> None:
        self._model = model
        self._rows: dict[Sequence, _Row] = {}
        # Until it is closed, the generator also keeps Metal's memory wired.
        self._generator = BatchGenerator(
            model,
            max_tokens=sys.maxsize,
            completion_batch_size=slots + 1,  # when it is full, it does not look for newcomers
            prefill_batch_size=slots,
            stream=mx.default_stream(mx.default_device()),
        )

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._rows

    def step(self, joining: list[Sequence]) -> None:
        """Decode one token for each row, after adding sequences that lack only their last."""
        for sequence in joining:
            self._join(sequence)
        if not self._rows:
            return
        self._generator.next()
        for sequence, row in self._rows.items():
            try:
                row.deliver()
            except Exception as error:
                sequence.fail(error)
        if leaving := [s for s, row in self._rows.items() if s.ended or row.overruled]:
            self.release(leaving)

    def view(self, sequence: Sequence) -> State:
        """A row's state, for another sequence to branch from."""
        uid, state = self._rows[sequence].uid, sequence.state
        layers, _ = self._generator.extract_cache([uid])[uid]
        return State(layers, state.length, state.checkpoints)

    def release(self, sequences: list[Sequence], settle: bool = True) -> None:
        """Take rows out, each with its own cache. Settling may give a job one more token."""
        for sequence in sequences:
            try:
                if settle:
                    self._rows[sequence].settle()
            except Exception as error:
                sequence.fail(error)
            sequence.state = self.view(sequence)
            sequence.state.detach()
        self._generator.remove([self._rows.pop(sequence).uid for sequence in sequences])

    def close(self) -> None:
        self._generator.remove([row.uid for row in self._rows.values()])
        self._rows.clear()
        self._generator.close()

    def _join(self, sequence: Sequence) -> None:
        row = self._rows[sequence] = _Row(sequence)
        signed = sequence.job.sampling.repetition_penalty != 1
        [row.uid] = self._generator.insert(
            [sequence.job.tokens[-1:]],
            caches=[sequence.state.layers],
            samplers=[row],
            logits_processors=[[row.keep_logits] if signed else []],
        )
        sequence.state.layers = self._model.new_state().layers  # the batch has the contents now
