"""Speculative decoding: where draft tokens come from, and how many are worth verifying.

A draft only adds tokens to a step. Each token is still sampled from the model's own logits with
its own draw, and a draft token is kept only if it is that token, so the distribution cannot change.
"""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Protocol

# Matches are grouped by length. Each group starts with a chance that the match goes on for one
# more token, and learns the reply's own.
_MATCH_LENGTHS = (2, 3, 4, 6, 10, 16, 32)
_PRIOR_CHANCES = (0.2, 0.3, 0.45, 0.6, 0.75, 0.88, 0.96)
_LEARNING_RATES = (0.1, 0.1, 0.1, 0.08, 0.05, 0.03, 0.015)
# A copy of this length that breaks off is looked for again, within so many tokens on both sides.
_COPY_LENGTH, _EDIT_LENGTH = 6, 8
_MIN_CHANCE = 0.1
_MIN_GAIN = 1.05  # a smaller one is lost in the noise of the timings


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
