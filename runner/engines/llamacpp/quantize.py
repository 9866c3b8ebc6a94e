"""Quantizes a GGUF with llama.cpp's quantizer, in a child process that ends with its parent.

The caller thus loads no GPU library, and survives an abort.
"""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runner.engines import worker_environment
from runner.engines.machine import usable_cores
from runner.errors import RunnerError

_BUFFER_BYTES = 64 * 2**20  # larger tensors are quantized a few rows at a time
_POLL_SECONDS = 0.25


def quantize(source: Path, target: Path, file_type: int, report: Callable[[int], None]) -> None:
    """`report` is told how many bytes have been written."""
    command = [sys.executable, "-P", "-m", __name__, str(source), str(target), str(file_type)]
    environment = worker_environment("llamacpp")
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
        ) as child:
            while child.poll() is None:
                report(target.stat().st_size if target.exists() else 0)
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
        if child.returncode:
            log.seek(0)
            lines = log.read().decode(errors="replace").strip().splitlines()
            reason = lines[-1] if lines and child.returncode > 0 else f"status {child.returncode}"
            raise RunnerError(
                f"llama.cpp cannot quantize the model ({reason}): check that {target.parent} has "
                "room, or leave out :QUANT"
            )


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _main(source: str, target: str, file_type: str) -> int:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    import llama_cpp

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = int(file_type), usable_cores()
    params.max_buf_size = _BUFFER_BYTES
    return int(llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), params))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
