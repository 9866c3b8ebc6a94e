"""Plain requests for testing the core and the engines, and references to hold them to."""

from typing import NamedTuple

import numpy as np
import pytest

from runner.engines.interface import ANYTHING, DONE, Capabilities, Chunk, Next, SamplingParams
from runner.engines.llamacpp import native
from runner.engines.llamacpp.context import MAX_DRAFT_TOKENS, Context
from runner.engines.llamacpp.limits import BATCH_SIZE, Limits
from runner.engines.llamacpp.model import read_weights
from runner.engines.llamacpp.offload import Placement
from runner.scheduler.scheduler import Scheduler

RARE = 90  # `text` has only the tokens below it
GREEDY = SamplingParams(temperature=0)


class PlainRequest:
    """Takes `count` tokens. `guide(request)` may give a `Next`, first and after each token."""

    def __init__(
        self,
        prompt,
        count,
        sampling=GREEDY,
        *,
        guide=None,
        guided=None,
        stops=(),
        checkpoints=(),
        top_logprobs=None,
        media=(),
        cache_salt="",
        scores_prompt=False,
    ):
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.limit = len(prompt) + count
        self.checkpoints = checkpoints
        self.sampling = sampling
        self.top_logprobs = top_logprobs
        self.guided = guide is not None if guided is None else guided
        self.media, self.cache_salt = media, cache_salt
        self.cached_tokens, self.cache_sources = 0, {}
        self.draft_tokens = self.accepted_draft_tokens = 0
        self.unscored, self.prompt_logprobs = len(prompt) - 1 if scores_prompt else 0, []
        self.sampled = []  # the indexes of the tokens that were not forced
        self.logprobs = []
        self.error = None
        self._guide, self._stops = guide, stops
        self.next = ANYTHING if self.unscored and not count else self._answer()

    @property
    def reply(self):
        return self.tokens[self.prompt_length :]

    @property
    def ended(self):
        return self.next.done or self.error is not None

    def twin(self):
        """The same request, not yet started."""
        prompt = self.tokens[: self.prompt_length]
        return PlainRequest(
            prompt,
            self.limit - len(prompt),
            self.sampling,
            guide=self._guide,
            guided=self.guided,
            stops=self._stops,
            checkpoints=self.checkpoints,
            top_logprobs=self.top_logprobs,
        )

    def accept(self, token, logprobs=None):
        assert not self.ended, "a token came after the end"
        self.sampled.append(len(self.tokens))
        self.tokens.append(token)
        self.logprobs.append(logprobs)
        self.next = DONE if token in self._stops else self._answer()
        return self.next

    def accept_prompt(self, logprobs):
        assert len(logprobs) <= self.unscored and not self.sampled
        self.prompt_logprobs += logprobs
        self.unscored -= len(logprobs)
        if not self.unscored and self.limit == self.prompt_length:
            self.next = DONE

    def fail(self, error):
        self.error = error

    def _answer(self):
        answer = (self._guide and self._guide(self)) or ANYTHING
        forced = answer.forced[: self.limit - len(self.tokens)]
        self.tokens += forced
        return Next(forced, answer.mask, answer.done or len(self.tokens) >= self.limit)


def mask_of(allowed, words=None):
    """The bit mask that allows just these tokens."""
    mask = np.zeros(words or max(allowed, default=0) // 32 + 1, np.uint32)
    for token in allowed:
        mask[token // 32] |= np.uint32(1 << token % 32)
    return mask.view(np.int32)


class SimulatedEngine:
    slots, context = 16, 100_000
    draft_model = draft_head = None

    def __init__(self, **capabilities):
        sizes = {"token_bytes": 128 << 10, "cache_bytes": 1 << 40, "weight_bytes": 4500 << 20}
        self.capabilities = Capabilities(sequences=32, **{"vocabulary": 100} | sizes | capabilities)

    def execute(self, plan):
        return {}

    def sampler(self, request):
        return None

    def sample(self, rows):
        return [(1, None)] * len(rows)

    def min_length(self, sequence, length):
        return 0

    def fork(self, source, target, length, checkpoint=None):
        return True

    def free(self, sequence):
        pass


class Pass(NamedTuple):
    sequences: int
    tokens: int  # of the longest chunk


def quick_step(plan):
    return 1e-4 * (3 + tokens_in(plan))


class RecordingScheduler(Scheduler):
    """Keeps each plan. Only plans advance its clock, so a busy machine changes nothing."""

    def __init__(self, engine, chunk=None, seconds=quick_step, store=None):
        self.engine, self.plans, self.now = engine, [], 0.0
        self.store = store and store(engine.capabilities.trims_anywhere)
        execute = engine.execute

        def recorded(plan):
            ruined = execute(plan)
            self.plans.append(plan)
            self.now += seconds(plan)
            return ruined

        engine.execute = recorded
        super().__init__(engine, clock=lambda: self.now, store=self.store)
        if chunk:
            self._planner._token_budget = lambda _, taken=0: taken + chunk

    @property
    def passes(self):
        return [Pass(len(p.chunks), max(len(c.tokens) for c in p.chunks)) for p in self.plans]


def tokens_in(plan):
    return sum(len(chunk.tokens) for chunk in plan.chunks)


def prefilled(reports):
    return sum(report.prefilled for report in reports)


def finish(scheduler, *requests):
    """Step until these requests, already added, have ended. Returns the steps' reports."""
    reports = []
    while not all(request.ended for request in requests):
        reports.append(scheduler.step())
        assert len(reports) < 20_000, "the scheduler makes no progress"
    return reports


def run(scheduler, *requests):
    for request in requests:
        scheduler.add(request)
    return finish(scheduler, *requests)


# Kernels change with a batch's shape, and round differently. A wrong cache is off by far more.
ROUNDING = 0.02


class ColdModel:
    def __init__(self, path):
        native.start()
        model = read_weights(path, [], Placement(), mapped=True)
        self.context = Context(model, Limits(1, 4096, 4096, 1), threads=1)

    def logprobs(self, tokens, first):
        """A row for what follows each token, from the one at `first`."""
        self.context.truncate(0, 0)
        for start in range(0, first, BATCH_SIZE):
            assert self.context.evaluate([Chunk(0, start, tokens[:first][start:][:BATCH_SIZE], 0)])
        rows = []
        for start in range(first, len(tokens), MAX_DRAFT_TOKENS):
            part = tokens[start : start + MAX_DRAFT_TOKENS]
            assert self.context.evaluate([Chunk(0, start, part, len(part))])
            rows.append(self.context.logits(len(part)).copy())
        logits = np.concatenate(rows)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def check(self, *requests):
        """Each token has its cold probability; unguided and greedy, it is the likeliest too."""
        for request in requests:
            assert request.error is None
            rows = self.logprobs(request.tokens, request.prompt_length - 1)[:-1]
            rows = rows[np.array(request.sampled, int) - request.prompt_length]
            chosen = rows[np.arange(len(rows)), [request.tokens[i] for i in request.sampled]]
            reported = [logprobs.chosen for logprobs in request.logprobs]
            np.testing.assert_allclose(reported, chosen, atol=ROUNDING, rtol=0)
            if not request._guide and request.sampling == GREEDY:
                np.testing.assert_allclose(chosen, rows.max(axis=1), atol=ROUNDING, rtol=0)


def text(seed, length):
    """Tokens for a random model's prompt. Texts of different seeds differ from the first token."""
    return [seed % RARE, *np.random.default_rng(seed).integers(0, RARE, length - 1).tolist()]


def checked_request(prompt, count, *arguments, **options):
    """A request that keeps what `ColdModel.check` reads."""
    return PlainRequest(prompt, count, *arguments, top_logprobs=1, **options)


def saying(reply):
    """A `guide` whose masks allow only this reply, which the engine must still sample."""
    return lambda request: Next(mask=mask_of([reply[len(request.reply) % len(reply)]]))


def on(*architectures, engines=("llamacpp", "mlx")):
    """Run a test's `rig` on these architectures alone, named as llama.cpp names them."""
    mlx_names = {"gpt-oss": "gpt_oss", "qwen35": "qwen3_5"}
    names = [
        f"{engine} {mlx_names.get(name, name) if engine == 'mlx' else name}"
        for engine in engines
        for name in architectures
    ]
    return pytest.mark.parametrize("rig", names, indirect=True)
