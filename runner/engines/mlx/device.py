"""The device that MLX computes on."""

import ctypes
import sys

import mlx.core as mx

from runner.engines.machine import Device, host_memory, usable_cores
from runner.engines.mlx.environment import openblas

_MACOS_RESERVE = 6 << 30
_NO_OPENBLAS = (
    "OpenBLAS is not installed, so MLX prefills very slowly on this CPU: "
    "install libopenblas0, or use --engine llamacpp"
)


def probe() -> Device:
    total, free = host_memory()
    if on_cpu():
        slow = sys.platform == "linux" and openblas() is None
        return Device("CPU", total, free, _NO_OPENBLAS if slow else "")
    info = mx.device_info()
    if mx.metal.is_available():
        # The GPU shares the host's memory, but macOS lets it hold only so much.
        limit = int(info["max_recommended_working_set_size"])
        free = min(free, limit - mx.get_active_memory())
        return Device(f"Metal ({info['device_name']})", limit, max(free, 0))
    total, free = int(info["total_memory"]), int(info["free_memory"])
    return Device(f"CUDA ({info['device_name']})", total, free)


def set_wired_limit(wired_bytes: int | None, memory_bytes: int | None = None) -> None:
    """Wired memory cannot be paged out, so by default macOS keeps a third, and 6 GiB at least.

    Workers divide the rest in proportion to `memory_bytes`. With 0, MLX wires nothing.
    """
    if wired_bytes == 0 or not mx.metal.is_available():
        return
    info = mx.device_info()
    total, working_set = int(info["memory_size"]), int(info["max_recommended_working_set_size"])
    if wired_bytes is None:
        allowed = min(working_set, max(total - max(total // 3, _MACOS_RESERVE), 0))
        wired_bytes = allowed * min(memory_bytes or working_set, working_set) // working_set
    mx.set_wired_limit(min(wired_bytes, working_set))  # more is an error


def on_cpu() -> bool:
    return mx.default_device().type == mx.cpu


def use_threads(threads: int | None) -> None:
    """MLX computes on one thread; only OpenBLAS, where it was preloaded, can use more."""
    process = ctypes.CDLL(None)
    if hasattr(process, "openblas_set_num_threads"):
        process.openblas_set_num_threads(threads or usable_cores())
