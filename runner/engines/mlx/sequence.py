"""A job while the engine holds it."""

import collections.abc
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from runner.engines.interface import Job
from runner.engines.mlx.draws import NO_TOKEN, Ask, draw
from runner.engines.mlx.model import Model
from runner.engines.mlx.sampler import Sampler
from runner.engines.sampling import SamplingError, logprobs

_SHORT_RUN = 32  # forced tokens that are decoded; a longer run is read as a prompt is


class Draw(NamedTuple):
    """A token that the device may still be computing.

    The arrays are the whole batch's: a slice of them would queue behind the next pass.
    """

    tokens: mx.array
    logits: mx.array
    row: int


class Sequence:
    """Between steps, `state` holds the first `state.length` of the job's tokens.

    Whatever goes wrong in choosing or delivering a token fails this job, and is not raised.
    """

    def __init__(self, job: Job, model: Model) -> None:
        self._model = model
        self._check(job.tokens)
        self.job = job
        self._sampler = Sampler(job, model.vocabulary)
        self.started = False
        self.failed = False
        self.served = False  # whether this step has given it a token
        self.restart()

    def restart(self) -> None:
        """Let go of the cache, to compute or find the tokens again."""
        self.ids = np.array(self.job.tokens, np.int64)  # what other sequences can share
        self.state = self._model.new_state()
        self.stops: set[int] = set()  # lengths that get a checkpoint, if the model needs them
        self.decoding = False  # whether it has had a token since

    @property
    def ended(self) -> bool:
        return self.failed or self.job.next.done

    @property
    def backlog(self) -> int:
        """Tokens to compute before the last one, whose logits give the next."""
        return max(len(self.job.tokens) - 1 - self.state.length, 0)

    @property
    def needs_prefill(self) -> bool:
        return self.backlog > (_SHORT_RUN if self.decoding else 0)

    def ask(self, logits: mx.array, row: int, unseen: mx.array | None = None) -> Ask | int:
        try:
            return self._sampler.ask(logits, row, unseen)
        except Exception as error:
            self.fail(error)
            return NO_TOKEN

    def sample(self, logits: mx.array) -> None:
        """Choose the next token from one row of logits, and give it to the job."""
        rows = logits[None]
        self.deliver(Draw(draw(rows, [self.ask(rows, 0)]), rows, 0))

    def deliver(self, drawn: Draw) -> None:
        """Wait for a token and give it to the job, unless that has ended."""
        if self.ended:
            return
        try:
            token, top = int(np.asarray(drawn.tokens)[drawn.row]), self.job.top_logprobs
            if token == NO_TOKEN:
                raise SamplingError(
                    "the model's logits are not numbers, or the grammar allows no token here"
                )
            scores = None
            if top is not None:
                scores = logprobs(np.asarray(drawn.logits)[drawn.row], token, top)
            self.served = self.decoding = True
            if forced := self.job.accept(token, scores).forced:
                self._check(forced)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        if not self.ended:
            self.job.fail(error)
        self.failed = True

    def _check(self, tokens: collections.abc.Sequence[int]) -> None:
        # MLX would read past the embedding table.
        size = self._model.vocabulary
        if not tokens or min(tokens) < 0 or max(tokens) >= size:
            raise ValueError(f"tokens are missing, or not among the model's {size}")
