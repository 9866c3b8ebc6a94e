"""Runs templates in child processes.

Jinja's sandbox keeps a template from Python's objects, but bounds neither time nor memory. A
process can be killed, and its work does not take the GIL from the engine.
"""

import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

from tutti_proto.ipc import Crashed
from tutti_proto.ipc.pool import Pool

MAX_LENGTH = 2**20  # of the output, in characters
# Starting a process costs far more than a usual render, so those queue for the resident one.
QUEUE_SECONDS = 0.05
EXTRA_PROCESSES = 8


class Sandbox:
    """Safe from any thread."""

    def __init__(self, seconds: float = 10, memory: int = 512 * 2**20) -> None:
        pool = partial(Pool, "runner.models.template.jinja", cpu_seconds=seconds, memory=memory)
        self._resident = pool(1, idle_seconds=threading.TIMEOUT_MAX)
        self._resident_lock = threading.Lock()
        self._extra = pool(EXTRA_PROCESSES)

    def render(
        self, source: str, variables: dict[str, Any], now: float = 0, max_length: int = MAX_LENGTH
    ) -> str:
        """`now` is the Unix time that the template sees. Raises JobError with its reason."""
        resident = self._resident_lock.acquire(timeout=QUEUE_SECONDS)
        pool = self._resident if resident else self._extra
        call = partial(pool.call, "render", source, variables, now or time.time(), max_length)
        try:
            for _ in range(2):
                with suppress(Crashed):  # something else killed it
                    return call(gives=bytes).decode(errors="surrogatepass")
        finally:
            if resident:
                self._resident_lock.release()
        raise ChildProcessError("The process that renders templates crashed twice.")

    def close(self) -> None:
        self._resident.close()
        self._extra.close()


SANDBOX = Sandbox()
