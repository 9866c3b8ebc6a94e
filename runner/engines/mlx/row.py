"""One sequence's place in the batch.

The batch runs one token ahead: a pass is fed the token sampled in the last one, and samples the
next before the host has seen the first. That keeps a GPU busy while Python works. Only a job that
steers is shown its token in between, because its answer shapes the next draw.
"""

import mlx.core as mx

from runner.engines.mlx.draws import NO_TOKEN, Ask
from runner.engines.mlx.sequence import Draw, Sequence


class Row:
    """No method raises: in the middle of a pass, that would cost the other rows a token."""

    def __init__(self, sequence: Sequence, uid: int) -> None:
        self.sequence, self.uid = sequence, uid
        self.overruled = False  # the job steered after all, so the token ahead is not its next
        self.ahead: Draw | None = None  # sampled, and not yet fed to the model
        self._due: Draw | None = None  # fed, and not yet given to the job

    def ask(self, logits: mx.array, inputs: mx.array, index: int) -> Ask | int:
        """How to choose the next input, given a pass that may still be uncomputed."""
        sequence, job = self.sequence, self.sequence.job
        sequence.state.length += 1
        self._due, self.ahead = self.ahead, None
        if self._due and (job.steers or job.next.mask is not None):
            sequence.deliver(self._due)
            self._due = None
        if sequence.ended:
            return NO_TOKEN
        if sequence.state.length < len(job.tokens):
            # A forced token takes a pass: leaving the batch to skip ahead would copy all of it.
            return job.tokens[sequence.state.length]
        return sequence.ask(logits, index, inputs if self._due else None)

    def deliver(self) -> None:
        """Give the job what the last pass has made, now that the next is under way."""
        sequence, job = self.sequence, self.sequence.job
        if self._due:
            sequence.deliver(self._due)
            self._due = None
            self.overruled = bool(job.next.forced) or job.next.mask is not None
        # Neither a first token nor a last one should wait for another pass.
        urgent = not sequence.decoding or len(job.tokens) + 1 >= job.limit
        if urgent and self.ahead and not self.overruled:
            sequence.deliver(self.ahead)
            self.ahead = None

    def settle(self) -> None:
        """Use up the logits that ran ahead, since they are lost on leaving the batch."""
        sequence = self.sequence
        if self.ahead and not sequence.ended and len(sequence.job.tokens) == sequence.state.length:
            sequence.sample(self.ahead.logits[self.ahead.row])
