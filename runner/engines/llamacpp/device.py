"""The devices that this build of llama.cpp can compute on."""

import ctypes
from pathlib import Path
from typing import NamedTuple

from runner.engines.llamacpp import native
from runner.engines.llamacpp.offload import MemoryBudget, Placement
from runner.engines.machine import Device, host_memory, is_apple_silicon

_CPU, _GPU, _INTEGRATED_GPU = 0, 1, 2
_NVIDIA = ("an NVIDIA GPU", "GGML_CUDA")
_GPU_DRIVERS = {
    Path("/dev/nvidiactl"): _NVIDIA,
    Path("/usr/lib/wsl/lib/libcuda.so"): _NVIDIA,
    Path("/dev/kfd"): ("an AMD GPU", "GGML_HIP"),
}
_BACKEND_NAMES = {"MTL": "Metal", "RPC": "shard"}
_COMPUTE_BUFFERS, _OS_RESERVE = 1 << 30, 4 << 30


class Processor(NamedTuple):
    """One ggml device, here or on a shard."""

    handle: int
    backend: str
    description: str
    free: int
    total: int
    shares_host_memory: bool


def describe(handle: int) -> Processor:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    native.device_memory(handle, free, total)
    backend = native.backend_name(native.device_backend(handle)).decode()
    backend = _BACKEND_NAMES.get(backend, backend)
    shared = native.device_type(handle) != _GPU or (backend == "Metal" and is_apple_silicon())
    description = native.device_description(handle).decode(errors="replace")
    return Processor(handle, backend, description, free.value, total.value, shared)


def gpus() -> list[Processor]:
    """As llama.cpp chooses them: integrated ones only if there is no other."""
    return _processors(_GPU) or _processors(_INTEGRATED_GPU)


def cpu() -> Processor:
    return _processors(_CPU)[0]


def _processors(kind: int) -> list[Processor]:
    native.start()
    handles = map(native.device_at, range(native.device_count()))
    return [describe(handle) for handle in handles if native.device_type(handle) == kind]


def name_of(processors: list[Processor]) -> str:
    if not processors:
        return "CPU"
    return f"{processors[0].backend} ({', '.join(p.description for p in processors)})"


def summary(processors: list[Processor], placement: Placement, layers: int) -> str:
    """Where a loaded model is, for the start-up message."""
    shares = [(p, n) for p, n in zip(processors, placement.layers, strict=True) if n]
    parts = [f"{name_of([processor])}: {count} layers" for processor, count in shares]
    if (on_cpu := layers + 1 - sum(placement.layers)) and shares:
        parts.append(f"CPU: {on_cpu} layers")
    if len(parts) <= 1:
        parts = [name_of([processor for processor, _ in shares])]
    if placement.cpu_moe and shares:
        parts.append(f"CPU: the experts of {placement.cpu_moe} layers")
    return " + ".join(parts)


def memory_budget(
    local: list[Processor], remote: list[Processor], memory_bytes: int | None = None
) -> MemoryBudget:
    """With `memory_bytes`, it does not follow the free memory, so each start plans alike."""
    cards = [gpu for gpu in local if not gpu.shares_host_memory]
    # A card's free memory is rounded down to a 32nd, since a desktop's share of it varies.
    gpus = [gpu.free - gpu.free % max(gpu.total // 32, 1) for gpu in local]
    host = host_memory()[1]
    if memory_bytes is not None:
        gpus = [min(free, memory_bytes * free // max(sum(gpus), 1)) for free in gpus]
        total = host_memory()[0]
        host = min(memory_bytes - (sum(gpus) if cards else 0), total - min(total // 8, _OS_RESERVE))

    def usable(free: int) -> int:
        return free - min(_COMPUTE_BUFFERS, free // 4)

    shards = tuple(usable(processor.free) for processor in remote)
    return MemoryBudget(usable(host), tuple(map(usable, gpus)), shards, dedicated=bool(cards))


def probe() -> Device:
    found = gpus()
    total, free = host_memory()
    dedicated = [gpu for gpu in found if not gpu.shares_host_memory]
    return Device(
        name_of(found),
        total + sum(gpu.total for gpu in dedicated),
        free + sum(gpu.free for gpu in dedicated),
        warning="" if found else _unused_gpu_warning(),
    )


def _unused_gpu_warning() -> str:
    found = [gpu for file, gpu in _GPU_DRIVERS.items() if file.exists()]
    if is_apple_silicon():
        found = [("an Apple GPU", "GGML_METAL")]
    if not found:
        return ""
    gpu, flag = found[0]
    return (
        f"this machine has {gpu}, but llama.cpp cannot use it and will run on the CPU; check the"
        f' driver, or reinstall llama-cpp-python with CMAKE_ARGS="-D{flag}=ON -DGGML_RPC=ON"'
    )
