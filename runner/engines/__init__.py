"""The engines, behind one interface. Importing this package imports neither library."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from runner.engines.machine import Device, is_apple_silicon
from runner.errors import RunnerError
from tutti_proto.ipc import child_environment

if TYPE_CHECKING:
    from runner.engines.interface import Engine, EngineSettings

_PACKAGES = {"mlx": ("mlx", "mlx_lm", "llguidance"), "llamacpp": ("llama_cpp", "llguidance")}
ENGINES = tuple(_PACKAGES)
_HUGE_PAGES = "glibc.malloc.hugetlb"
_ENGINE_VARIABLES = (
    r"(GGML|LLAMA|MLX|MTL|METAL|CUDA|CUBLAS|NCCL|NVIDIA|HIP|ROCR|ROCM|ROCBLAS|HSA|AMD|GPU|VK"
    r"|RADV|MESA|OCL|ONEAPI|SYCL|ZE|ZES|OMP|GOMP|KMP|MKL|OPENBLAS|VECLIB|RAYON"
    r"|GLIBC|MALLOC|GRPC|XDG)_.*"
)


def choose_engines(name: str) -> tuple[str, ...]:
    """The installed engines that `--engine NAME` allows, the best for this machine first."""
    suited = ("mlx", "llamacpp") if is_apple_silicon() else ("llamacpp", "mlx")
    candidates = suited if name == "auto" else (name,)
    if installed := tuple(e for e in candidates if all(map(find_spec, _PACKAGES[e]))):
        return installed
    raise RunnerError(
        f"the {candidates[0]} engine is not installed: in Tutti's folder, run `make setup` or "
        f"`pip install '.[{candidates[0]}]'`"
    )


def probe_engine(engine: str) -> Device:
    """Sets up the GPU in this process, so only a worker calls it."""
    device: Device = import_module(f"runner.engines.{engine}.device").probe()
    return device


def worker_environment(engine: str) -> dict[str, str]:
    """What the engine and its drivers need, and no secret."""
    environment = child_environment(_ENGINE_VARIABLES)
    if engine == "mlx":
        environment |= import_module("runner.engines.mlx.environment").worker_environment()
    elif sys.platform == "linux" and _HUGE_PAGES not in environment.get("GLIBC_TUNABLES", ""):
        # Decoding streams through the repacked weights, which is faster on huge pages.
        tunables = f"{environment.get('GLIBC_TUNABLES', '')}:{_HUGE_PAGES}=1"
        environment["GLIBC_TUNABLES"] = tunables.lstrip(":")
    return environment


def load_engine(
    engine: str,
    path: Path,
    settings: "EngineSettings",
    progress: Callable[[float], None] | None = None,
) -> "Engine":
    """`progress` is given the fraction of the weights that is loaded."""
    package = "mlx.split" if engine == "mlx" and settings.shards else engine
    loaded: Engine = import_module(f"runner.engines.{package}.engine").load(
        path, settings, progress
    )
    return loaded
