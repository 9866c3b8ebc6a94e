"""What a model costs in memory."""

from dataclasses import dataclass
from typing import NamedTuple


class Layer(NamedTuple):
    dense: int
    experts: int = 0


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    layers: tuple[Layer, ...]
    input: int  # the token embeddings, which always stay on the host
    output: int
    per_token: int  # of KV cache
    per_sequence: int  # a sliding window or a recurrent state
    trained_context: int
    embedding: bool = False
    tied: bool = False  # the output matrix is the input's

    @property
    def weights(self) -> int:
        """All that can be offloaded."""
        return sum(layer.dense + layer.experts for layer in self.layers) + self.output

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.layers)

    def cache_bytes(self, cells: int, sequences: int) -> int:
        return cells * self.per_token + sequences * self.per_sequence
