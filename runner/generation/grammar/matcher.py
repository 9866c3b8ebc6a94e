"""One reply's progress through a grammar."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray


class GrammarError(Exception):
    """llguidance cannot compile a grammar, or cannot go on with it."""


def check(matcher: LLMatcher) -> LLMatcher:
    """llguidance never raises: it goes into an error state, whose mask ends the reply."""
    if matcher.is_error():
        raise GrammarError(matcher.get_error().partition("\n")[0][:200])
    return matcher


class Matcher:
    def __init__(self, compiled: LLMatcher, vocabulary: LLTokenizer) -> None:
        self._matcher = compiled.deep_copy()
        self._mask = np.zeros((vocabulary.vocab_size + 31) // 32, np.int32)
        self._address = self._mask.ctypes.data
        self._forced: deque[int] = deque()  # kept, since a long run is slow to compute

    @property
    def accepting(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def stopped(self) -> bool:
        """Whether nothing can follow."""
        return self._matcher.is_stopped()

    def consume(self, token: int) -> None:
        if self._forced and self._forced.popleft() != token:
            self._forced.clear()
        if not self._matcher.consume_token(token):
            check(self._matcher)

    def try_consume(self, tokens: list[int]) -> bool:
        """Consume tokens that were sampled with no mask, and say whether all of them fit."""
        return self._matcher.try_consume_tokens(tokens) == len(tokens)

    def forced(self) -> Sequence[int]:
        if not self._forced:
            self._forced.extend(self._matcher.compute_ff_tokens())
        return self._forced

    def mask(self) -> NDArray[np.int32]:
        self._matcher.unsafe_compute_mask_ptr(self._address, self._mask.nbytes)
        check(self._matcher)
        return self._mask
