"""A plain `Job`, and a loop that runs some on an engine, for testing engines alone."""

import numpy as np

from runner.engines.interface import ANYTHING, DONE, Next, Sampling

GREEDY = Sampling(temperature=0)


class PlainJob:
    """Takes `count` tokens. `steer(job)` may answer, first and after each token, with a `Next`."""

    def __init__(
        self,
        prompt,
        count,
        sampling=GREEDY,
        *,
        steer=None,
        steers=None,
        stops=(),
        checkpoints=(),
        top_logprobs=None,
    ):
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.limit = len(prompt) + count
        self.checkpoints = checkpoints
        self.sampling = sampling
        self.top_logprobs = top_logprobs
        self.steers = steer is not None if steers is None else steers
        self.cached_tokens = 0
        self.logprobs = []
        self.error = None
        self._steer, self._stops = steer, stops
        self.next = self._answer()

    @property
    def reply(self):
        return self.tokens[self.prompt_length :]

    @property
    def ended(self):
        return self.next.done or self.error is not None

    def twin(self):
        """The same request, not yet started."""
        prompt = self.tokens[: self.prompt_length]
        return PlainJob(
            prompt,
            self.limit - len(prompt),
            self.sampling,
            steer=self._steer,
            steers=self.steers,
            stops=self._stops,
            checkpoints=self.checkpoints,
            top_logprobs=self.top_logprobs,
        )

    def accept(self, token, logprobs=None):
        assert not self.ended, "a token came after the end"
        self.tokens.append(token)
        self.logprobs.append(logprobs)
        self.next = DONE if token in self._stops else self._answer()
        return self.next

    def fail(self, error):
        self.error = error

    def _answer(self):
        answer = (self._steer and self._steer(self)) or ANYTHING
        forced = answer.forced[: self.limit - len(self.tokens)]
        self.tokens += forced
        return Next(forced, answer.mask, answer.done or len(self.tokens) >= self.limit)


def mask_of(allowed, words=None):
    """The bit mask that allows just these tokens."""
    mask = np.zeros(words or max(allowed, default=0) // 32 + 1, np.uint32)
    for token in allowed:
        mask[token // 32] |= np.uint32(1 << token % 32)
    return mask.view(np.int32)


def finish(engine, *jobs):
    """Step until these jobs, already added, have ended. Returns the steps' reports."""
    reports = []
    while not all(job.ended for job in jobs):
        reports.append(engine.step())
        assert len(reports) < 20_000, "the engine makes no progress"
    return reports


def run(engine, *jobs):
    for job in jobs:
        engine.add(job)
    return finish(engine, *jobs)
