"""One sequence of an engine, driven with no scheduler, and moved in the exported layout."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from runner.engines.interface import Chunk, StepPlan
from tests.support.engines import PlainRequest


class Saved(NamedTuple):
    length: int
    blocks: dict  # tensors, by their start and end
    checkpoint: dict | None

    def sliced(self, cuts):
        """The tokens between the first and the last cut, in blocks that end at each."""
        parts = list(self.blocks.values())
        whole = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        blocks = {(a, b): {name: t[a:b] for name, t in whole.items()} for a, b in pairwise(cuts)}
        return self._replace(blocks=blocks)


class Sequence:
    def __init__(self, engine, id=0):
        self.engine, self.id, self.length = engine, id, 0

    def read(self, tokens, media=()):
        """Prefill. The spans count from the sequence's start."""
        start, spans = self.length, {span.start: span for span in media}
        end = start + len(tokens)
        while (at := self.length) < end:
            span = spans.get(at)
            stop = span.end if span else min([at + 200, end, *(s for s in spans if s > at)])
            chunk = Chunk(self.id, at, tokens[at - start : stop - start], 0, span)
            assert not self.engine.execute(StepPlan([chunk]))
            self.length = stop
        return self

    def follow(self, tokens):
        """Decode these tokens, and give the logprobs after each."""
        return np.array([decode([self], [token])[0] for token in tokens])

    def greedy(self, token, count):
        """The logprobs of a greedy reply that starts after this token."""
        rows = [decode([self], [token])[0]]
        while len(rows) < count:
            rows += decode([self], [int(rows[-1].argmax())])
        return np.array(rows)

    def fork(self, id, length, checkpoint=None):
        assert self.engine.fork(self.id, id, length, checkpoint)
        other = Sequence(self.engine, id)
        other.length = length
        return other

    def save(self, block=128):
        engine, length = self.engine, self.length
        cuts = pairwise([*range(0, length, block), length])
        blocks = {cut: engine.export_tokens(self.id, *cut) for cut in cuts}
        if engine.capabilities.trims_anywhere:
            return Saved(length, blocks, None)
        return Saved(length, blocks, engine.export_checkpoint(engine.checkpoint(self.id), length))

    def restore(self, saved):
        for cut, tensors in saved.blocks.items():
            self.engine.import_tokens(self.id, *cut, tensors)
        if saved.checkpoint is not None:
            self.engine.import_checkpoint(self.id, saved.length, saved.checkpoint)
        self.length = saved.length
        return self


def decode(sequences, tokens):
    """One step of one batch. Gives each sequence's logprobs."""
    engine = sequences[0].engine
    chunks = [Chunk(s.id, s.length, [token], 1) for s, token in zip(sequences, tokens, strict=True)]
    assert not engine.execute(StepPlan(chunks))
    for sequence in sequences:
        sequence.length += 1
    return sampled_logprobs(engine, len(sequences))


def sampled_logprobs(engine, outputs):
    request = PlainRequest([0], 1, top_logprobs=engine.capabilities.vocabulary)
    samples = engine.sample([(row, engine.sampler(request)) for row in range(outputs)])
    return [np.array([value for _, value in sorted(scores.top)]) for _, scores in samples]


def mean_kl(expected, actual):
    return (np.exp(expected) * (expected - actual)).sum(axis=1).mean()
