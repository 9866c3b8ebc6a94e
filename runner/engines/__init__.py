"""The engines, behind one interface. Importing this package imports neither library."""

import sys
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from runner.engines.machine import Device, is_apple_silicon
from runner.errors import RunnerError
from tutti_proto.ipc import JobError, child_environment
from tutti_proto.ipc.pool import Pool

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


def choose_engine(name: str) -> str:
    """Resolve `auto`, and make sure that the engine is installed."""
    suited = ("mlx", "llamacpp") if is_apple_silicon() else ("llamacpp", "mlx")
    candidates = suited if name == "auto" else (name,)
    for engine in candidates:
        if all(find_spec(package) for package in _PACKAGES[engine]):
            return engine
    raise RunnerError(
        f"the {candidates[0]} engine is not installed: in Tutti's folder, run `make setup` or "
        f"`pip install '.[{candidates[0]}]'`"
    )


def probe_device(engine: str) -> Device:
    """Ask in a process of its own, so that the caller holds no GPU context."""
    with closing(Pool(__name__, 1, environment=worker_environment(engine), quiet=True)) as pool:
        try:
            return pool.call("_probe", engine, gives=Device)
        except JobError as error:
            raise RunnerError(f"the {engine} engine cannot start ({error}): reinstall it") from None


def _probe(engine: str) -> object:
    try:
        return import_module(f"runner.engines.{engine}.device").probe()
    except Exception as error:
        raise JobError(" ".join(str(error).split())) from None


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


def load_engine(engine: str, path: Path, settings: "EngineSettings") -> "Engine":
    loaded: Engine = import_module(f"runner.engines.{engine}.engine").load(path, settings)
    return loaded
