"""A job while the engine holds it."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from runner.engines.interface import Job
from runner.engines.mlx.model import Model
from runner.engines.mlx.sampler import NO_TOKEN, Sampler
from runner.engines.sampling import SamplingError, logprobs


class Draw(NamedTuple):
    """A token that the device may still be computing."""

    token: mx.array
    logits: mx.array


class Sequence:
    """Between steps, `state` holds the first `state.length` of the job's tokens."""

    def __init__(self, job: Job, model: Model) -> None:
        self._vocabulary = model.vocabulary
        self._check(job.tokens)
        self.job = job
        self.ids = np.array(job.tokens, np.int64)  # as of when it last had to wait
        self.state = model.new_state()
        self.stops: set[int] = set()  # lengths that get a checkpoint, if the model needs them
        self.sampler = Sampler(job, model.vocabulary)
        self.started = False
        self.failed = False
        self.served = False  # whether this step has given it a token
        self._counted = job.prompt_length

    @property
    def ended(self) -> bool:
        return self.failed or self.job.next.done

    @property
    def backlog(self) -> int:
        """Tokens to compute before decoding, which starts from the last one."""
        return max(len(self.job.tokens) - 1 - self.state.length, 0)

    def draw(self, logits: mx.array, unseen: mx.array | None = None) -> Draw:
        """Sample what follows the job's tokens and, after them, one that it has not seen yet."""
        tokens = self.job.tokens
        if self.sampler.penalizes:
            self._count(unseen)
        position = len(tokens) + (unseen is not None)
        return Draw(self.sampler.draw(logits, position, self.job.next.mask), logits)

    def deliver(self, draw: Draw) -> None:
        """Wait for a token and give it to the job."""
        token, job = int(draw.token), self.job
        if token == NO_TOKEN:
            raise SamplingError("the model's logits are not numbers, or the grammar allows none")
        top = job.top_logprobs
        scores = None if top is None else logprobs(np.asarray(draw.logits), token, top)
        self.served = True
        if forced := job.accept(token, scores).forced:
            self._check(list(forced))

    def fail(self, error: Exception) -> None:
        if not self.ended:
            self.job.fail(error)
        self.failed = True

    def _count(self, unseen: mx.array | None) -> None:
        tokens = self.job.tokens
        if self._counted < len(tokens):
            self.sampler.count(mx.array(tokens[self._counted :]))
            self._counted = len(tokens)
        if unseen is not None:
            self.sampler.count(unseen)
            self._counted += 1

    def _check(self, tokens: list[int]) -> None:
        # MLX would read past the embedding table.
        if not tokens or min(tokens) < 0 or max(tokens) >= self._vocabulary:
            raise ValueError(f"tokens are missing, or not among the model's {self._vocabulary}")
