"""Runs templates in a process of their own.

Jinja's sandbox keeps a template from Python's objects, but bounds neither time nor memory. A
process can be ended, and its work does not take the GIL from the engine.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

PROGRAM = Path(__file__).with_name("guest.py")
SETTINGS = ("PYTHON", "HOME", "TZ", "LD_LIBRARY_PATH")  # no secret reaches a template's process
WATCH_SECONDS = 0.02


class TemplateFailed(Exception):
    """The message is the template's reason."""


class Overrun(TemplateFailed):
    """The template had to be stopped."""


class Sandbox:
    """Starts its process when first needed, and again after losing it. Safe from any thread."""

    def __init__(self, seconds: float = 10, memory: int = 512 * 2**20) -> None:
        self._seconds = seconds
        self._memory = memory
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, source: str, variables: dict[str, Any], now: float | None = None) -> str:
        """`now` is the time that the template sees, in Unix seconds."""
        clocks = {"now": now or time.time(), "seconds": self._seconds}
        order = json.dumps({"source": source, "variables": variables, **clocks})
        with self._lock:
            try:
                reply = self._exchange(order.encode())
            except ChildProcessError:  # something else ended it
                reply = self._exchange(order.encode())
        answer: dict[str, str] = json.loads(reply)
        if "error" in answer:
            raise TemplateFailed(answer["error"])
        return answer["text"]

    def close(self) -> None:
        if process := self._process:
            self._process = None
            self._connection.close()
            process.kill()
            process.wait()

    def _exchange(self, order: bytes) -> bytes:
        process = self._process or self._start()
        try:
            self._connection.send_bytes(order)
            # Watched from here because macOS does not enforce RLIMIT_AS.
            while not self._connection.poll(WATCH_SECONDS):
                if psutil.Process(process.pid).memory_info().rss > self._memory + 32 * len(order):
                    self.close()
                    raise Overrun(f"it needed more than {self._memory // 2**20} MiB of memory")
            return self._connection.recv_bytes()
        except (EOFError, OSError, psutil.Error):
            self.close()
            if process.returncode == -signal.SIGPROF:
                raise Overrun(f"it ran for more than {self._seconds:g} seconds") from None
            raise ChildProcessError(
                f"The process that renders templates ended with status {process.returncode}."
            ) from None

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", PROGRAM, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={name: text for name, text in os.environ.items() if name.startswith(SETTINGS)},
                start_new_session=True,  # Ctrl-C is for the worker, whose end closes the pipe
            )
        return self._process


SANDBOX = Sandbox()
atexit.register(SANDBOX.close)
