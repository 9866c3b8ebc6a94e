"""Decoding a lone sequence several tokens at a time, by checking guesses from its own past.

A batch cannot do this: its rows share one write position, and each would keep a different number
of guesses. Nor can a recurrent layer, which cannot take a wrong guess back.
"""

import time
from weakref import WeakKeyDictionary

import mlx.core as mx

from runner.engines.drafts import Drafter, draft_lengths
from runner.engines.mlx.model import Model
from runner.engines.mlx.sequence import Sequence

_MAX_GUESSES = 15
_PATIENCE = 16  # steps without a guess before rejoining the batch, as each move copies the cache
_FIRST_OVERHEAD, _MIN_OVERHEAD, _MAX_OVERHEAD = 4.0, 0.25, 16.0
_LEARNING_RATE = 0.2


class Speculator:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._drafters: WeakKeyDictionary[Sequence, Drafter] = WeakKeyDictionary()
        self._patience = 0
        self._single_seconds = model.token_seconds
        self._overhead = _FIRST_OVERHEAD  # a pass's fixed cost, in units of one more token's

    def wants(self, sequence: Sequence) -> bool:
        """Whether this step is better taken here than in the batch, which overlaps its steps."""
        self._patience = _PATIENCE if self._guess(sequence) else self._patience - 1
        return self._patience > 0

    def step(self, sequence: Sequence) -> None:
        """Decode a sequence that is outside the batch and lacks only its last token."""
        tokens, state = sequence.job.tokens, sequence.state
        start = state.length
        inputs = [tokens[-1], *self._guess(sequence)]
        began = time.perf_counter()
        logits = self._model.extend(state, inputs)
        mx.eval(logits)
        self._learn(len(inputs), time.perf_counter() - began)
        kept = 0
        while kept < len(inputs) and tokens[start + kept : start + kept + 1] == [inputs[kept]]:
            kept += 1
            if sequence.ended:
                break
            if start + kept == len(tokens):  # otherwise the next token was forced
                sequence.deliver(sequence.draw(logits[kept - 1]))
        state.undo(len(inputs) - kept)

    def _guess(self, sequence: Sequence) -> list[int]:
        job = sequence.job
        drafter = self._drafters.setdefault(sequence, Drafter())
        drafter.follow(job.tokens)
        room = job.limit - len(job.tokens) - 1
        [count] = draft_lengths([drafter], [room], _MAX_GUESSES, self._overhead)
        return drafter.guess(count)

    def _learn(self, count: int, seconds: float) -> None:
        if count == 1:
            self._single_seconds += _LEARNING_RATE * (seconds - self._single_seconds)
            return
        share = (seconds / self._single_seconds - 1) / (count - 1)  # of a pass, for each guess
        overhead = max(1 / max(share, 1 / _MAX_OVERHEAD) - 1, _MIN_OVERHEAD)
        self._overhead += _LEARNING_RATE * (overhead - self._overhead)
