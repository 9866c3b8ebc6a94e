"""Slots, context and cache memory, suited to the model and the machine."""

from typing import NamedTuple

from runner.engines.interface import EngineSettings
from runner.engines.machine import Device
from runner.engines.mlx.state import CacheSize
from runner.errors import RunnerError

_MAX_SLOTS = 16
_TYPICAL_LENGTH = 2048
_MIN_CONTEXT = 64
_MIB = 1 << 20
_MIN_CACHE = 256 * _MIB


class CacheLimits(NamedTuple):
    slots: int
    context: int
    cache_bytes: int


def spare_memory(settings: EngineSettings, device: Device, weight_bytes: int) -> int:
    """What the weights leave. With `memory_bytes` it is the same at each start."""
    if settings.memory_bytes is None:
        return device.memory_free
    return max(0, min(settings.memory_bytes, device.memory_total) - weight_bytes)


def choose_limits(
    settings: EngineSettings, size: CacheSize, trained_context: int, free_bytes: int
) -> CacheLimits:
    """`free_bytes` is what the weights have left."""
    wanted = settings.context or trained_context
    cache_bytes = settings.cache_bytes
    if cache_bytes is None:
        # A batch is copied when a row joins or leaves, and a pass needs working memory besides.
        cache_bytes = max(free_bytes // 3, min(size.at(wanted), free_bytes // 2), _MIN_CACHE)
    context = size.longest(cache_bytes, wanted)
    needed = settings.context or min(wanted, _MIN_CONTEXT)
    if context < needed:
        raise RunnerError(
            f"a context of {needed} tokens needs {size.at(needed) / _MIB:.1f} MiB of cache, "
            f"and {cache_bytes / _MIB:.1f} MiB is available: "
            "lower --context, or raise --cache-memory"
        )
    typical = size.at(min(context, _TYPICAL_LENGTH))
    slots = settings.slots or min(cache_bytes // typical, _MAX_SLOTS)
    return CacheLimits(slots, context, cache_bytes)
