"""Speculative decoding: where draft tokens come from, and how many are worth verifying.

A draft only adds tokens to a step. Each token is still sampled from the model's own logits with
its own draw, and a draft token is kept only if it is that token, so the distribution cannot change.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

MAX_DRAFT_LENGTH = 16  # from a draft model or a head

# Matches are grouped by length. Each group starts with a chance that the match goes on for one
# more token, and learns the reply's own.
_MATCH_LENGTHS = (2, 3, 4, 6, 10, 16, 32)
_PRIOR_CHANCES = (0.2, 0.3, 0.45, 0.6, 0.75, 0.88, 0.96)
_LEARNING_RATES = (0.1, 0.1, 0.1, 0.08, 0.05, 0.03, 0.015)
# A copy of this length that breaks off is looked for again, within so many tokens on both sides.
_COPY_LENGTH, _EDIT_LENGTH = 6, 8
_MIN_CHANCE = 0.1
_MIN_GAIN = 1.05  # a smaller one is lost in the noise of the timings
_COPYING = 0.85  # with this chance, prompt lookup is as good as a draft model, and free
_PASSING = 0.3  # about the least chance at which a draft token pays for its row


class Proposer(Protocol):
    """A source of draft tokens for one request."""

    def update(self, tokens: Sequence[int]) -> None:
        """Catch up with the request's tokens."""

    def chance(self, index: int) -> float:
        """That draft token number `index` is accepted, if those before it are."""

    def propose(self, count: int) -> list[int]: ...


class NgramProposer:
    """Prompt lookup: proposes that the text goes on as an earlier passage did.

    It scores itself on every token, also where nothing was drafted.
    """

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that `rfind` does the searching
        self._source = 0  # where the matched passage goes on
        self._matched = 0
        self._broke_at = -_EDIT_LENGTH - 1
        self._broken_source = 0
        self._chances = list(_PRIOR_CHANCES)

    def update(self, tokens: Sequence[int]) -> None:
        known = len(self._text)
        self._text += "".join(map(chr, tokens[known:]))
        text = self._text
        for position in range(known, len(text)):
            if not self._matched:
                break
            right = text[position] == text[self._source]
            group = _group(self._matched)
            self._chances[group] += _LEARNING_RATES[group] * (right - self._chances[group])
            if not right and self._matched >= _COPY_LENGTH:
                self._broke_at, self._broken_source = position, self._source
            self._source += 1
            self._matched = self._matched + 1 if right else 0
        if not self._matched and len(text) - self._broke_at <= _EDIT_LENGTH:
            self._resume_copy()
        self._seek_longer_match()

    def chance(self, index: int) -> float:
        return self._chances[_group(self._matched + index)] if self._matched else 0.0

    def propose(self, count: int) -> list[int]:
        # A passage that runs into the end of the text is a repeat, and goes on as one.
        passage = self._text[self._source : self._source + count]
        return [ord(passage[index % len(passage)]) for index in range(count)]

    def _resume_copy(self) -> None:
        text, start = self._text, self._broken_source
        if (place := text.find(text[-1], start, min(start + _EDIT_LENGTH, len(text) - 1))) >= 0:
            self._source, self._matched = place + 1, _COPY_LENGTH

    def _seek_longer_match(self) -> None:
        text = self._text
        for length in _MATCH_LENGTHS:
            if length > self._matched:
                start = text.rfind(text[-length:], 0, len(text) - 1)
                if start < 0:
                    return
                self._source, self._matched = start + length, length


def _group(matched: int) -> int:
    return bisect_right(_MATCH_LENGTHS, matched) - 1


class Calibration:
    """A draft token's chance: a logistic regression on what is known of it, fitted as it goes."""

    def __init__(self) -> None:
        self.mean = 0.7  # of the latest chances
        self._weights, self._count = np.array([0.5, 0.8, 1.0]), 0

    @staticmethod
    def features(confidence: float, agreed: bool) -> NDArray[np.float64]:
        """`confidence` is the draft's own probability. `agreed`: prompt lookup says the same."""
        confidence = min(max(confidence, 0.02), 0.98)
        return np.array([1, math.log(confidence / (1 - confidence)), agreed])

    def chance(self, features: NDArray[np.float64]) -> float:
        return (1 + math.tanh(self._weights @ features / 2)) / 2

    def learn(self, features: NDArray[np.float64], right: bool) -> None:
        self._count += 1
        chance, rate = self.chance(features), max(0.2, 4 / (3 + self._count))
        self._weights += rate * (right - chance) * features / (1 + features @ features / 4)
        self.mean += rate / 4 * (chance - self.mean)


class DraftProposer:
    """Offers a draft model's tokens or those of prompt lookup, whichever promise more.

    The drafter supplies the former, for all requests at once. Each is scored, verified or not.
    """

    def __init__(self, lookup: Proposer, calibration: Calibration) -> None:
        self.drafted: list[int] = []
        self.written = self.novel = 0  # tokens of the reply: all, and those outside long copies
        self._lookup, self._calibration = lookup, calibration
        self._features: list[NDArray[np.float64]] = []
        self._chances: list[float] = []
        self._known = 0
        self._agreed = self._chosen = False

    @property
    def copying(self) -> bool:
        return self._lookup.chance(0) >= _COPYING

    def update(self, tokens: Sequence[int]) -> None:
        if len(tokens) == self._known:
            return
        new = tokens[self._known :] if self._known else tokens[-1:]
        self.written += len(new)
        self.novel += 0 if self.copying else len(new)
        for token, drafted, features in zip(new, self.drafted, self._features, strict=False):
            self._calibration.learn(features, token == drafted)
            if token != drafted:
                break
        self._known, self.drafted, self._features, self._chances = len(tokens), [], [], []
        self._chosen = False
        self._lookup.update(tokens)

    def extend(self, token: int, confidence: float) -> None:
        lookup = self._lookup
        self.drafted.append(token)
        self._agreed = lookup.chance(0) > 0 and lookup.propose(len(self.drafted)) == self.drafted
        self._features.append(Calibration.features(confidence, self._agreed))
        self._chances.append(self._calibration.chance(self._features[-1]))
        looked_up = [lookup.chance(index) for index in range(MAX_DRAFT_LENGTH)]
        self._chosen = self._agreed or _promise(self._chances) >= _promise(looked_up)

    def expected(self, further: int = 0) -> float:
        """How many of the drafted tokens are accepted, if so many further ones follow them."""
        return math.fsum(accumulate(self._chances + [self._calibration.mean] * further, mul))

    def chance(self, index: int) -> float:
        if self._chosen and index < len(self._chances):
            return self._chances[index]
        return self._lookup.chance(index) if self._agreed or not self._chosen else 0.0

    def propose(self, count: int) -> list[int]:
        own = self._chosen and not self._agreed
        return self.drafted[:count] if own else self._lookup.propose(count)


def _promise(chances: list[float]) -> float:
    return sum(max(reached - _PASSING, 0) for reached in accumulate(chances, mul))


def expected_tokens(proposer: Proposer, length: int) -> float:
    """Of a draft of this length."""
    return math.fsum(accumulate(map(proposer.chance, range(length)), mul))


def draft_lengths(
    proposers: Sequence[Proposer], limits: Sequence[int], budget: int, cost: Callable[[int], float]
) -> list[int]:
    """Share at most `budget` draft tokens among a step's requests, for the most tokens a second.

    `cost` gives the step's time with so many draft tokens, over its time with none. A draft token
    must raise the tokens per cost, so a busy batch takes only the likeliest.
    """
    lengths = [0] * len(proposers)
    tokens = float(len(proposers))
    best, best_rate = lengths.copy(), tokens
    offers = [(-proposer.chance(0), i) for i, proposer in enumerate(proposers) if limits[i] > 0]
    heapq.heapify(offers)
    for drafted in range(1, budget + 1):
        # Look past lengths that do not pay, as a larger batch may have a faster kernel.
        if not offers or -offers[0][0] < _MIN_CHANCE:
            break
        negated, i = heapq.heappop(offers)
        lengths[i] += 1
        tokens -= negated
        if (rate := tokens / cost(drafted)) > best_rate * (1 if any(best) else _MIN_GAIN):
            best, best_rate = lengths.copy(), rate
        if lengths[i] < limits[i]:
            heapq.heappush(offers, (negated * proposers[i].chance(lengths[i]), i))
    return best
