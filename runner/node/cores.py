"""Divides a CPU's cores among the workers that are busy on it, whichever node they belong to.

Compute threads wait for each other hundreds of times in a step, so two workers that each take
every core are far slower than two that take half. A busy worker holds the lock on one file of a
folder, which the kernel frees if it dies.
"""

import fcntl
import hashlib
import itertools
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path

from runner.engines.machine import allowed_cpus, usable_cores

_CHECK_SECONDS = 0.25


class BusyWorkers:
    def __init__(self) -> None:
        # Machines may share a home, and nodes that are pinned to different cores do not compete.
        place = repr((socket.gethostname(), sorted(allowed_cpus()))).encode()
        self._folder = user_cache_path("tutti") / "busy" / hashlib.sha256(place).hexdigest()[:16]
        self._folder.mkdir(parents=True, exist_ok=True)
        self._held: BinaryIO | None = None

    def count_others(self, busy: bool) -> int:
        """Also tells them whether this worker is `busy`."""
        if self._held and not busy:
            self._held.close()
            self._held = None
        elif busy and not self._held:
            locks = (_lock(self._folder / str(n), fcntl.LOCK_EX) for n in itertools.count())
            self._held = next(filter(None, locks))
        return sum(map(_is_held, self._folder.iterdir())) - busy


def share_cores(is_busy: Callable[[], bool], use_threads: Callable[[int], None]) -> None:
    """Runs for ever, on a thread of its own."""
    cores = usable_cores()
    with suppress(OSError):  # a read-only home: this worker keeps its threads
        workers = BusyWorkers()
        while True:
            use_threads(max(cores // (1 + workers.count_others(is_busy())), 1))
            time.sleep(_CHECK_SECONDS)


def _lock(path: Path, mode: int) -> BinaryIO | None:
    file = path.open("a+b")
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def _is_held(path: Path) -> bool:
    if file := _lock(path, fcntl.LOCK_SH):
        file.close()
    return file is None
