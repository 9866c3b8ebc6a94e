"""What a worker needs in its environment before MLX is loaded."""

import ctypes.util
import os
import sys
from pathlib import Path

# OpenBLAS's kernels by what they need, fastest first.
_KERNELS = {
    "SkylakeX": {"avx512f", "avx512cd", "avx512dq", "avx512bw", "avx512vl"},
    "Haswell": {"avx2", "fma"},
}


def worker_environment(cpuinfo: Path = Path("/proc/cpuinfo")) -> dict[str, str]:
    """Preload OpenBLAS if the machine has it: MLX's Linux wheel ships the slow reference BLAS."""
    library = openblas()
    if library is None:
        return {}
    environment = {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}".strip()}
    # OpenBLAS knows CPUs by model number, and takes one newer than itself for a Pentium 4.
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    kernels = next((name for name, needs in _KERNELS.items() if needs <= flags), None)
    if kernels and "OPENBLAS_CORETYPE" not in os.environ:
        environment["OPENBLAS_CORETYPE"] = kernels
    return environment


def openblas() -> str | None:
    return ctypes.util.find_library("openblas") if sys.platform == "linux" else None
