"""Slots, context and cache memory, suited to the model and the machine."""

from typing import NamedTuple

from runner.engines.interface import EngineSettings
from runner.engines.mlx.state import Footprint
from runner.errors import RunnerError

_MAX_SLOTS = 16
_TYPICAL_LENGTH = 2048
_MIN_CONTEXT = 64
_MIB = 1 << 20
_MIN_CACHE = 256 * _MIB  # macOS reports little as free, and makes room when it is asked


class Limits(NamedTuple):
    slots: int
    context: int
    cache_bytes: int


def choose_limits(
    settings: EngineSettings, footprint: Footprint, trained_context: int, free_bytes: int
) -> Limits:
    """`free_bytes` is what the weights have left."""
    wanted = settings.context or trained_context
    cache_bytes = settings.cache_bytes
    if cache_bytes is None:
        # A batch is copied when a row joins or leaves, and a pass needs working memory besides.
        cache_bytes = max(free_bytes // 3, min(footprint.at(wanted), free_bytes // 2), _MIN_CACHE)
    context = footprint.longest(cache_bytes, wanted)
    needed = settings.context or min(wanted, _MIN_CONTEXT)
    if context < needed:
        raise RunnerError(
            f"a context of {needed} tokens needs {footprint.at(needed) / _MIB:.1f} MiB of cache, "
            f"and {cache_bytes / _MIB:.1f} MiB is available: "
            "lower --context, or raise --cache-memory"
        )
    typical = footprint.at(min(context, _TYPICAL_LENGTH))
    slots = settings.slots or min(cache_bytes // typical, _MAX_SLOTS)
    return Limits(slots, context, cache_bytes)
