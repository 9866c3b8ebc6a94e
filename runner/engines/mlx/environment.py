"""What a worker needs in its environment before MLX is loaded."""

import ctypes.util
import os
import sys


def worker_environment() -> dict[str, str]:
    """Preload OpenBLAS if the machine has it: MLX's Linux wheel ships the slow reference BLAS."""
    library = openblas()
    if library is None:
        return {}
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}".strip()}


def openblas() -> str | None:
    return ctypes.util.find_library("openblas") if sys.platform == "linux" else None
