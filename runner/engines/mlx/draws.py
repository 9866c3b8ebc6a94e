"""Temperature, top-k, top-p and min-p, as in `runner.engines.sampling`, but on the device.

Nothing here waits for a result. Rows with the same rule share their operations, whatever their
seeds, so a batch costs little more to sample than one row.
"""

from collections import defaultdict
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from runner.engines.interface import Sampling
from runner.engines.race import BLOCK, Race
from runner.engines.sampling import COLDEST

NO_TOKEN = -1  # the logits held a NaN, or allowed nothing


class Rule(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def of(cls, settings: Sampling, vocabulary: int) -> "Rule":
        if settings.temperature < COLDEST or settings.top_k == 1:
            return cls()
        top_k = settings.top_k if 0 < settings.top_k < vocabulary else 0
        return cls(settings.temperature, top_k, settings.top_p, settings.min_p)


class Ask(NamedTuple):
    """How to choose one row's token."""

    rule: Rule
    race: Race | None  # None if the rule is greedy
    scores: mx.array | None  # in place of the row's logits


def draw(logits: mx.array, asks: list[Ask | int]) -> mx.array:
    """A token, or NO_TOKEN, for each row of logits. A row that gives a token gets it back."""
    groups: defaultdict[Rule, dict[int, Ask]] = defaultdict(dict)
    for index, ask in enumerate(asks):
        if isinstance(ask, Ask):
            groups[ask.rule][index] = ask
    tokens = mx.array([NO_TOKEN if isinstance(ask, Ask) else ask for ask in asks], mx.int32)
    for rule, group in groups.items():
        whole, scores = len(group) == len(asks), logits
        if not whole or any(ask.scores is not None for ask in group.values()):
            scores = mx.stack(
                [logits[i] if a.scores is None else a.scores for i, a in group.items()]
            )
        chosen = _choose(scores, rule, [ask.race for ask in group.values() if ask.race])
        if whole:
            return chosen
        tokens[mx.array(list(group))] = chosen
    return tokens


def _choose(scores: mx.array, rule: Rule, races: list[Race]) -> mx.array:
    best = scores.max(-1)
    if rule.temperature:
        weights = mx.exp((scores - best[:, None]) / rule.temperature)
        tokens = _winners(_truncate(weights, rule), races)
    else:
        tokens = scores.argmax(-1)
    return mx.where(mx.abs(best) < mx.inf, tokens.astype(mx.int32), NO_TOKEN)


def _winners(weights: mx.array, races: list[Race]) -> mx.array:
    """`Race.winner`, for each row."""
    blocks, places = (mx.array(np.stack(leads)) for leads in zip(*races, strict=True))
    if padding := -weights.shape[1] % BLOCK:
        weights = mx.pad(weights, [(0, 0), (0, padding)])
    grid = weights.reshape(len(races), -1, BLOCK)
    block = (grid.sum(-1) * blocks).argmax(-1)
    finalists = grid[mx.arange(len(races)), block]
    return block * BLOCK + (finalists * places).argmax(-1)


def _truncate(weights: mx.array, rule: Rule) -> mx.array:
    """Zero what top-k, top-p and min-p drop. The likeliest token weighs 1."""
    likeliest = mx.topk(weights, rule.top_k) if rule.top_k else weights
    if rule.top_p < 1:
        ranked = mx.sort(likeliest)[:, ::-1]
        held = ranked.cumsum(-1)
        last = (held >= rule.top_p * held[:, -1:]).argmax(-1, keepdims=True)
        weights = _keep(weights, last.astype(mx.int32) + 1, mx.take_along_axis(ranked, last, -1))
    elif rule.top_k:
        weights = _keep(weights, rule.top_k, likeliest.min(-1, keepdims=True))
    return mx.where(weights >= rule.min_p, weights, 0) if rule.min_p else weights


def _keep(weights: mx.array, count: mx.array | int, cutoff: mx.array) -> mx.array:
    """Keep `count` weights, down to `cutoff`. Ties, common in half precision, go to lower ids."""
    above, tied = weights > cutoff, weights == cutoff
    lucky = tied & (tied.astype(mx.int32).cumsum(-1) <= count - above.sum(-1, keepdims=True))
    return mx.where(above | lucky, weights, 0)
