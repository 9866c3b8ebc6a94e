"""What a model costs in memory."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

# The GGUF keys that `cache_costs` reads, less the architecture's prefix.
CACHE_KEYS = (
    "embedding_length",
    *(f"attention.{key}" for key in ("head_count", "head_count_kv", "key_length_mla")),
    *(f"attention.{part}_length{kind}" for part in ("key", "value") for kind in ("", "_swa")),
    *(f"attention.{key}" for key in ("sliding_window_pattern", "shared_kv_layers")),
    *(f"ssm.{key}" for key in ("conv_kernel", "inner_size", "state_size", "group_count")),
)
# Where a GGUF states no pattern, one layer in so many has full attention. Most others use 4.
_WINDOW_PERIODS = {"gpt-oss": 2, "gemma2": 2, "gemma3": 6, "gemma3n": 5}
_WINDOW_SLACK = 64  # a sequence's share of the cells that a window keeps free for a batch
_LINEAR_HEAD = 128  # at most, in the recurrent layers that have no `ssm` keys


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
    resizable: bool = True  # False with LongRoPE, whose frequencies depend on the pool's size
    mtp_per_token: int = 0  # of KV cache for its MTP layers, if it has any
    has_embeddings: bool = True  # a head may borrow the model's

    @property
    def file_bytes(self) -> int:
        return self.input + self.weights - (self.output if self.tied else 0)

    @property
    def weights(self) -> int:
        """All that can be offloaded."""
        return sum(layer.dense + layer.experts for layer in self.layers) + self.output

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.layers)

    def cache_bytes(self, cells: int, sequences: int) -> int:
        return cells * self.per_token + sequences * self.per_sequence


def cache_costs(
    architecture: str,
    keys: Mapping[str, list[int]],
    layers: list[Collection[str]],
    window: int,
) -> tuple[int, int]:
    """Bytes of cache for each token and each sequence. `layers` has each one's tensor names.

    Layers are placed before any cache exists, and llama.h tells a cache's size only once it does.
    """

    def number(key: str, layer: int = 0) -> int:
        values = keys.get(key) or [0]
        return values[layer % len(values)]

    width = number("embedding_length")
    pattern = keys.get("attention.sliding_window_pattern", [_WINDOW_PERIODS.get(architecture, 4)])
    if len(pattern) == 1:
        pattern = [1] * (pattern[0] - 1) + [int(pattern[0] == 0)]
    inner, state = number("ssm.inner_size"), number("ssm.state_size")
    channels = inner + 2 * number("ssm.group_count") * state
    floats = state * inner + (number("ssm.conv_kernel") - 1) * channels or width * _LINEAR_HEAD

    per_token = per_sequence = 0
    for index, names in enumerate(layers[: len(layers) - number("attention.shared_kv_layers")]):
        if any(name.startswith(("ssm_", "shortconv", "time_mix")) for name in names):
            per_sequence += 4 * floats
            if "attn_k" not in names:
                continue
        sliding = window and pattern[index % len(pattern)]
        heads = number("attention.head_count", index)
        key, value = (
            (sliding and number(f"attention.{part}_length_swa"))
            or number(f"attention.{part}_length")
            or width // max(heads, 1)
            for part in ("key", "value")
        )
        if "attention.head_count_kv" in keys:
            heads = number("attention.head_count_kv", index)
        size = 2 * heads * (key if number("attention.key_length_mla") else key + value)
        if sliding:
            per_sequence += size * (window + _WINDOW_SLACK)
        else:
            per_token += size
    return per_token, per_sequence
