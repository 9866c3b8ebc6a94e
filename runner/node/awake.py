"""Keeps a Mac from idle sleep, which counts only the keyboard and mouse as activity."""

import asyncio
import logging
import os
import subprocess
from collections.abc import Callable

from tutti_proto.ipc import child_environment

log = logging.getLogger(__name__)

_CAFFEINATE = "/usr/bin/caffeinate"
_CHECK_SECONDS = 1.0
_LINGER_CHECKS = 300  # an agent runs its tools between requests


async def keep_awake(has_work: Callable[[], bool]) -> None:
    """Runs until cancelled."""
    # With -w it ends with this process, even a killed one.
    command = [_CAFFEINATE, "-i", "-w", str(os.getpid())]
    while True:
        while not has_work():
            await asyncio.sleep(_CHECK_SECONDS)
        try:
            process = subprocess.Popen(command, env=child_environment())
        except OSError as error:
            return log.warning("this Mac may sleep while it works: %s", error)
        try:
            idle = 0
            while idle < _LINGER_CHECKS:
                await asyncio.sleep(_CHECK_SECONDS)
                idle = 0 if has_work() else idle + 1
        finally:
            process.kill()
            process.wait()
