"""What a llama.cpp model gives with no cache, batching or guesses, to hold the engine to."""

import numpy as np

from runner.engines.interface import Next
from runner.engines.llamacpp import native
from runner.engines.llamacpp.context import BATCH_ROWS, DRAFT_ROWS, Context, Run
from runner.engines.llamacpp.model import read_weights
from runner.engines.llamacpp.offload import Placement
from tests.support.jobs import PlainJob, mask_of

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
