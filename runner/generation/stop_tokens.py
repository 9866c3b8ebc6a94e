"""The tokens that end a reply, and the mask that keeps it from ending too soon."""

import numpy as np
from numpy.typing import NDArray

from runner.generation.model import LoadedModel
from tutti_proto import generation_pb2 as pb

Mask = NDArray[np.int32]


class StopTokens:
    def __init__(
        self, model: LoadedModel, request: pb.Request, accepted: pb.Accepted, stop: list[str]
    ) -> None:
        own = model.stop_tokens | (model.infill.stops if accepted.infill else frozenset())
        # A raw prompt may name markers as stop strings, though they give no text.
        named = {model.tokenizer.markers.get(text) for text in ([] if accepted.opening else stop)}
        self.ids = own | (model.tokenizer.control & named)
        self.restricts = request.ignore_eos or request.min_tokens > 0
        self._min_tokens = request.min_tokens
        size = len(model.tokenizer.pieces)
        self._early = _all_but(self.ids, size) if request.min_tokens else None
        self._late = _all_but(own, size) if request.ignore_eos else None

    def barred(self, generated: int) -> bool:
        """Whether the model may not end its reply after so many tokens."""
        return generated < self._min_tokens or self._late is not None

    def restrict(self, mask: Mask | None, generated: int) -> Mask | None:
        """A grammar's mask, less the barred tokens. A grammar that can only end still does."""
        allowed = self._early if generated < self._min_tokens else self._late
        if mask is None or allowed is None:
            return allowed if mask is None else mask
        both = mask & allowed
        return both if both.any() else mask


def _all_but(tokens: frozenset[int], size: int) -> Mask:
    allowed = np.arange(size + -size % 32) < size
    allowed[list(tokens)] = False
    return np.packbits(allowed, bitorder="little").view(np.int32)
