"""The repetition, presence and frequency penalties of one request, for either engine's sampler."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import EngineRequest


class Penalties:
    """A token's entry changes only when it enters or leaves the window, so a step costs little."""

    def __init__(self, request: EngineRequest) -> None:
        self._request = request
        self._start = self._end = 0  # the window, in the request's tokens
        self._anywhere: Counter[int] = Counter()
        self._in_reply: Counter[int] = Counter()
        self._places: dict[int, int] = {}  # in the arrays below
        self._ids = np.zeros(0, np.intp)
        self._scales, self._offsets = np.zeros((2, 0), np.float32)

    @classmethod
    def of(cls, request: EngineRequest) -> "Penalties | None":
        params = request.sampling
        any_set = params.repetition_penalty != 1 or params.presence_penalty
        on = (any_set or params.frequency_penalty) and params.repeat_last_n != 0
        return cls(request) if on else None

    def update(self) -> tuple[NDArray[np.intp], NDArray[np.float32], NDArray[np.float32]]:
        """Distinct ids, what scales each one's logit toward less likely, and what it then loses."""
        request, params = self._request, self._request.sampling
        end = len(request.tokens)
        start = max(0, end - (params.repeat_last_n or end))
        left = self._count(self._start, min(start, self._end), -1)
        changed = left | self._count(max(start, self._end), end, 1)
        self._start, self._end = start, end
        if new := [token for token in changed if token not in self._places]:
            self._places |= {token: place for place, token in enumerate(new, len(self._places))}
            self._ids = np.append(self._ids, new)
            self._scales = np.append(self._scales, np.ones(len(new), np.float32))
            self._offsets = np.append(self._offsets, np.zeros(len(new), np.float32))
        for token in changed:
            place, count = self._places[token], self._in_reply[token]
            self._scales[place] = params.repetition_penalty if self._anywhere[token] else 1
            offset = params.presence_penalty + params.frequency_penalty * count
            self._offsets[place] = offset if count else 0
        return self._ids, self._scales, self._offsets

    def _count(self, start: int, end: int, change: int) -> set[int]:
        tokens = self._request.tokens[start:end]
        for index, token in enumerate(tokens, start):
            self._anywhere[token] += change
            if index >= self._request.prompt_length:
                self._in_reply[token] += change
        return set(tokens)
