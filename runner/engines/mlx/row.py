"""One sequence's place in the batch.

The batch runs one token ahead: a pass is fed the token sampled in the last one, and samples the
next before the host has seen the first. That keeps a GPU busy while Python works. Only a job that
steers is shown its token in between, because its answer shapes the next draw.
"""

import mlx.core as mx

from runner.engines.mlx.sequence import Draw, Sequence


class Row:
    """No method raises: in the middle of a pass, that would cost the other rows a token."""

    def __init__(self, sequence: Sequence, uid: int) -> None:
        self.sequence, self.uid = sequence, uid
        self.overruled = False  # the job steered after all, so the token ahead is not its next
        self._due: Draw | None = None  # fed to the model, and not yet given to the job
        self._ahead: Draw | None = None  # sampled, and not yet fed

    def choose(self, logits: mx.array) -> mx.array:
        """The input of the next pass, given this one's logits. Both may still be uncomputed."""
        sequence, job = self.sequence, self.sequence.job
        sequence.state.length += 1
        self._due, self._ahead = self._ahead, None
        if self._due and (job.steers or job.next.mask is not None):
            sequence.deliver(self._due)
            self._due = None
        if sequence.ended:
            return mx.array(0)
        if sequence.state.length < len(job.tokens):
            # A forced token takes a pass: leaving the batch to skip ahead would copy all of it.
            return mx.array(job.tokens[sequence.state.length])
        self._ahead = sequence.draw(logits, self._due)
        return self._ahead.token

    def deliver(self) -> None:
        """Give the job what the last pass has made, now that the next is under way."""
        sequence, job = self.sequence, self.sequence.job
        if self._due:
            sequence.deliver(self._due)
            self._due = None
            self.overruled = bool(job.next.forced) or job.next.mask is not None
        # Neither a first token nor a last one should wait for another pass.
        urgent = not sequence.decoding or len(job.tokens) + 1 >= job.limit
        if urgent and self._ahead and not self.overruled:
            sequence.deliver(self._ahead)
            self._ahead = None

    def settle(self) -> None:
        """Use up the logits that ran ahead, since they are lost on leaving the batch."""
        sequence = self.sequence
        if self._ahead and not sequence.ended and len(sequence.job.tokens) == sequence.state.length:
            sequence.deliver(sequence.draw(self._ahead.logits))
