"""Plain requests for testing the core and the engines, and references to hold them to."""

import numpy as np

from runner.engines.interface import ANYTHING, DONE, Next, Sampling
from runner.engines.llamacpp import native
from runner.engines.llamacpp.context import BATCH_ROWS, DRAFT_ROWS, Context, Run
from runner.engines.llamacpp.model import read_weights
from runner.engines.llamacpp.offload import Placement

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


# Kernels change with a batch's shape, and round differently. A wrong cache is off by far more.
ROUNDING = 0.02


class ColdModel:
    def __init__(self, path):
        native.start()
        self.context = Context(
            read_weights(path, [], Placement(), False, False), 4096, 1, threads=1
        )

    def logprobs(self, tokens, first):
        """A row for what follows each token, from the one at `first`."""
        self.context.truncate(0, 0)
        for start in range(0, first, BATCH_ROWS):
            assert self.context.evaluate([Run(0, start, tokens[:first][start:][:BATCH_ROWS], 0)])
        rows = []
        for start in range(first, len(tokens), DRAFT_ROWS):
            part = tokens[start : start + DRAFT_ROWS]
            assert self.context.evaluate([Run(0, start, part, len(part))])
            rows.append(self.context.logits(len(part)).copy())
        logits = np.concatenate(rows)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def check(self, *jobs):
        """Each token has its cold probability; unsteered and greedy, it is the likeliest too."""
        for job in jobs:
            assert job.error is None
            rows = self.logprobs(job.tokens, job.prompt_length - 1)[:-1]
            chosen = rows[np.arange(len(rows)), job.reply]
            reported = [logprobs.chosen for logprobs in job.logprobs]
            np.testing.assert_allclose(reported, chosen, atol=ROUNDING, rtol=0)
            if not job.steers and not job.sampling.temperature:
                np.testing.assert_allclose(chosen, rows.max(axis=1), atol=ROUNDING, rtol=0)


def text(seed, length):
    """Tokens for a random model's prompt. Texts of different seeds differ from the first token."""
    return [seed, *np.random.default_rng(seed).integers(0, 256, length - 1).tolist()]


def checked_job(prompt, count, *arguments, **options):
    """A job that keeps what `ColdModel.check` reads."""
    return PlainJob(prompt, count, *arguments, top_logprobs=0, **options)


def saying(reply):
    """A `steer` whose masks allow only this reply, which the engine must still sample."""
    return lambda job: Next(mask=mask_of([reply[len(job.reply) % len(reply)]]))
