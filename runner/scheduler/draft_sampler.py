"""Drawing draft tokens as the model will draw: with the request's settings and its noise."""

import math
from types import SimpleNamespace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import ANYTHING, EngineRequest
from runner.engines.sampling import Sampler


class DraftSampler:
    """Penalties count only the request's own tokens, and its mask holds for the first draw."""

    def __init__(self, request: EngineRequest, vocabulary: int) -> None:
        """`vocabulary` is the model's, on which the noise depends."""
        self._request, self._vocabulary = request, vocabulary
        self._view = SimpleNamespace(sampling=request.sampling, top_logprobs=0)
        self._sampler = Sampler(cast(EngineRequest, self._view))

    def sample(self, logits: NDArray[np.float32], drafted: int) -> tuple[int, float]:
        """The token after so many drafted ones, and its probability. Raises SamplingError."""
        request, view = self._request, self._view
        view.tokens, view.next = request.tokens, ANYTHING if drafted else request.next
        view.prompt_length = request.prompt_length - drafted  # moves the position in the reply
        if (missing := self._vocabulary - len(logits)) > 0:
            logits = np.pad(logits, (0, missing), constant_values=-np.inf)
        token, scores = self._sampler.sample(logits[: self._vocabulary])
        assert scores
        return token, math.exp(scores.chosen)
