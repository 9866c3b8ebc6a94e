"""The one protocol between a process and its children, on a socket that only the two hold.

- A parent's messages are pickles. A child handles foreign input, so its messages are MessagePack,
  which the parent decodes into a type that it names.
- A child exits when the socket closes, so even a killed parent leaves none behind.
- A child inherits only the variables that it needs.
"""

import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any

import msgspec

_ALWAYS_INHERITED = r"PYTHON.*|(DY)?LD_.*|PATH|HOME|TMPDIR|TZ|LANG|LC_.*"
_SECRET = re.compile(r"_(KEY|TOKEN|SECRET|PASSWORD)(_|$)")
_MAX_MESSAGE_BYTES = 1 << 30


class JobError(Exception):
    """A job cannot be done. Raised in a child, it is raised again in the parent."""


class Crashed(JobError):
    """The child ended before it answered."""


class LimitExceeded(JobError):
    """The job took too much processor time or memory. The message starts with "it"."""


def child_environment(names: str = "") -> dict[str, str]:
    """What Python itself needs, and the variables that the regex `names` matches."""
    wanted = re.compile(f"{_ALWAYS_INHERITED}|{names}")
    return {n: v for n, v in os.environ.items() if wanted.fullmatch(n) and not _SECRET.search(n)}


class Child:
    """Runs `python -m MODULE`, which makes a `Parent`. `quiet` discards its stderr."""

    def __init__(self, *command: str, environment: Mapping[str, str], quiet: bool = False) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                # -P: a file in the working directory must not pass for a library.
                [sys.executable, "-P", "-m", *command, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL if quiet else None,
                env=environment,
            )

    def send(self, message: object) -> int:
        """Returns the bytes sent. Raises OSError if the child has ended."""
        self._connection.send_bytes(data := pickle.dumps(message))
        return len(data)

    def poll(self, seconds: float) -> bool:
        return self._connection.poll(seconds)

    def receive(self, kind: Any) -> Any:
        """Raises OSError if the child has ended, or sent something that is not a `kind`."""
        try:
            data = self._connection.recv_bytes(_MAX_MESSAGE_BYTES)
            return msgspec.msgpack.decode(data, type=kind)
        except (EOFError, msgspec.DecodeError) as error:
            raise ConnectionError(str(error)) from None

    def kill(self) -> int:
        """Returns the exit status. A thread that is sending or receiving gets OSError."""
        self.process.kill()
        return self.process.wait()


class Parent:
    """A child's end. Make it before any slow import, so that the child can end during one."""

    def __init__(self) -> None:
        # A terminal or a service manager signals the whole group, but the parent decides.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._messages: SimpleQueue[bytes] = SimpleQueue()
        self._connection = Connection(int(sys.argv[-1]))
        self._sending = threading.Lock()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, message: object) -> None:
        data = msgspec.msgpack.encode(message)
        try:
            with self._sending:
                self._connection.send_bytes(data)
        except OSError:
            os._exit(0)

    def receive(self, seconds: float | None = None) -> Any:
        """Raises queue.Empty after `seconds`."""
        # Unpickled here, since that may import modules.
        return pickle.loads(self._messages.get(timeout=seconds))

    def _read(self) -> None:
        try:
            while True:
                self._messages.put(self._connection.recv_bytes())
        finally:
            os._exit(0)
