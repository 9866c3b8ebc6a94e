"""Decoding a lone sequence outside the batch, where one pass can take several tokens.

Those are forced tokens, and guesses from the sequence's own past. A batch cannot do this: its rows
share one write position, and each would move by a different number.
"""

from weakref import WeakKeyDictionary

import mlx.core as mx

from runner.engines.drafts import Drafter, draft_lengths
from runner.engines.mlx.device import work_clock
from runner.engines.mlx.model import Model
from runner.engines.mlx.sequence import Sequence

_MAX_GUESSES = 15
# Out here the device idles between passes, and each move in or out copies the cache. So a
# sequence comes out only for a good start, and stays only while it earns credit, counted in passes.
_WORTH_LEAVING = 2  # extra tokens in the first pass
_FIRST_CREDIT, _CREDIT_PER_TOKEN, _MAX_CREDIT = 6, 4, 24
_FIRST_OVERHEAD, _MIN_OVERHEAD, _MAX_OVERHEAD = 4.0, 0.25, 16.0
_LEARNING_RATE = 0.2


class Solo:
    def __init__(self, model: Model, speculate: bool) -> None:
        self._model = model
        self._speculate = speculate and model.new_state().can_undo
        self._drafters: WeakKeyDictionary[Sequence, Drafter] = WeakKeyDictionary()
        self._credit = 0
        self._single_seconds = model.token_seconds
        self._overhead = _FIRST_OVERHEAD  # a pass's fixed cost, in units of one more token's

    def wants(self, sequence: Sequence) -> bool:
        """Whether this step is better taken here than in the batch."""
        if self._credit <= 0 and sequence.backlog + len(self._guess(sequence)) >= _WORTH_LEAVING:
            self._credit = _FIRST_CREDIT
        return self._credit > 0

    def step(self, sequence: Sequence) -> None:
        tokens, state = sequence.job.tokens, sequence.state
        start, kept = state.length, sequence.backlog + 1
        inputs = tokens[start:] + self._guess(sequence)
        began = work_clock()
        logits = self._model.extend(state, inputs)
        mx.eval(logits)
        if sequence.decoding:  # a first pass also waits for the prefix to be copied
            self._learn(len(inputs), work_clock() - began)
        while True:
            if start + kept == len(tokens):  # otherwise the next token was forced
                sequence.sample(logits[kept - 1])
            if sequence.ended or kept == len(inputs) or tokens[start + kept] != inputs[kept]:
                break
            kept += 1
        state.undo(len(inputs) - kept)
        credit = max(self._credit - 1, 0) + _CREDIT_PER_TOKEN * (kept - 1)
        self._credit = 0 if sequence.ended else min(credit, _MAX_CREDIT)

    def _guess(self, sequence: Sequence) -> list[int]:
        if not self._speculate:
            return []
        job = sequence.job
        if (drafter := self._drafters.get(sequence)) is None:
            drafter = self._drafters[sequence] = Drafter()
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
