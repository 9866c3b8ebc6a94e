"""A draft model: a second engine, with a prefix cache of its own.

It reads a request's text and leaves out the images. It computes nothing until it is asked to
catch up or to predict.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import CacheFull, Chunk, DraftRow, Engine, EngineRequest, StepPlan
from runner.scheduler.prefix_cache import CachedSequence, PrefixCache
from runner.scheduler.proposers import MAX_DRAFT_LENGTH

_WORTH_SHARING = 32  # tokens


@dataclass(eq=False)
class _Text:
    """A request as the draft model reads it."""

    key: CachedSequence  # its true tokens
    cached: CachedSequence  # a prefix of them, and then perhaps draft tokens
    read: int  # how many of the request's tokens are in `key`
    verified: int  # how many of `cached` are known to be true
    checkpoint_at: list[int]


class DraftModel:
    needs_states = False

    def __init__(self, engine: Engine) -> None:
        self._engine, self._cache = engine, PrefixCache(engine)
        self._capabilities = engine.capabilities
        self.batch_size = engine.capabilities.batch_size
        self._texts: dict[int, _Text] = {}

    def backlog(self, sequence: int, request: EngineRequest) -> int:
        if len(request.tokens) + MAX_DRAFT_LENGTH > self._engine.context:
            return 0
        text = self._text(sequence, request)
        return max(1, len(text.key.tokens) - text.verified)

    def catch_up(self, sequence: int, request: EngineRequest, count: int) -> None:
        text = self._verified(sequence, request)
        tokens = text.key.tokens
        # Another request may have computed the same system prompt since this one began.
        match = self._cache.match_prefix(text.key, len(tokens) - 1)
        if match.length >= text.verified + _WORTH_SHARING:
            self._cache.release(text.cached, keep=False)
            text.cached = self._cache.allocate(text.key, match)
        end = min(len(text.cached.tokens) + count, len(tokens) - 1)
        while (start := len(text.cached.tokens)) < end:
            stop = min(
                [end, start + self.batch_size, *(n for n in text.checkpoint_at if n > start)]
            )
            self._execute([(text, tokens[start:stop])], outputs=0)
            if stop in text.checkpoint_at:
                self._cache.checkpoint(text.cached)
        text.verified = len(text.cached.tokens)

    def predict(self, rows: Sequence[DraftRow]) -> NDArray[np.float32]:
        inputs = []
        for sequence, request, drafted in rows:
            if drafted:
                text = self._texts[sequence]
                if len(drafted) == 1 and not self._capabilities.trims_anywhere:
                    self._cache.prepare_rollback(text.cached)
                inputs.append((text, drafted[-1:]))
            else:
                text = self._verified(sequence, request)
                inputs.append((text, text.key.tokens[text.verified :]))
        self._execute(inputs, outputs=1)
        for text, _ in inputs:
            text.verified = len(text.key.tokens)
        return self._engine.logits()

    def release(self, sequence: int, keep: bool = True) -> None:
        if text := self._texts.pop(sequence, None):
            if keep:
                self._cache.roll_back(text.cached, text.verified)
            self._cache.release(text.cached, keep)

    def _text(self, sequence: int, request: EngineRequest) -> _Text:
        if text := self._texts.get(sequence):
            text.key.tokens += self._readable(request.tokens[text.read :])
            text.read = len(request.tokens)
            return text
        tokens = self._readable(request.tokens)
        for span in reversed(request.media):
            del tokens[span.start : span.end]
        key = CachedSequence(-1, tokens, (), request.cache_salt)
        key.prompt_length = _without_media(request, request.prompt_length)
        cached = self._cache.allocate(key, self._cache.match_prefix(key, len(tokens) - 1))
        branches = [*request.checkpoints[:1], *request.checkpoints[-2:]]
        branches = [] if self._capabilities.trims_anywhere else branches
        checkpoint_at = [_without_media(request, length) for length in branches]
        text = _Text(key, cached, len(request.tokens), len(cached.tokens), checkpoint_at)
        self._texts[sequence] = text
        return text

    def _readable(self, tokens: list[int]) -> list[int]:
        """The model's vocabulary may have a few more tokens at its end."""
        return [token if token < self._capabilities.vocabulary else 0 for token in tokens]

    def _verified(self, sequence: int, request: EngineRequest) -> _Text:
        """Keep the draft tokens that were right. The last true token is left to give logits."""
        text = self._text(sequence, request)
        tokens, held = text.key.tokens, text.cached.tokens
        most = min(len(held), len(tokens) - 1)
        length = next((n for n in range(text.verified, most) if held[n] != tokens[n]), most)
        self._cache.roll_back(text.cached, length)
        text.verified = len(text.cached.tokens)
        return text

    def _execute(self, inputs: list[tuple[_Text, list[int]]], outputs: int) -> None:
        if sum(len(tokens) for _, tokens in inputs) > self.batch_size:
            raise CacheFull  # a sequence has lost its state for lack of room
        chunks = [Chunk(t.cached.id, len(t.cached.tokens), tokens, outputs) for t, tokens in inputs]
        for error in self._cache.execute(StepPlan(chunks)).values():
            raise error
        for text, tokens in inputs:
            text.cached.tokens += tokens


def _without_media(request: EngineRequest, length: int) -> int:
    return length - sum(span.end - span.start for span in request.media if span.end <= length)
