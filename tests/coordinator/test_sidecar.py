"""Standard modules stand in for jobs."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from coordinator.sidecar import JobError, Sidecars

TIMEOUT = 120


def pid_of(sidecars):
    return sidecars.call("getpid", gives=int, seconds=TIMEOUT)


async def gone(pid):
    async with asyncio.timeout(TIMEOUT):
        while psutil.pid_exists(pid):
            await asyncio.sleep(0.01)


def test_children_are_shared_and_leave_when_idle():
    async def scene():
        sidecars = Sidecars("os", 1, idle_seconds=0.2)
        (pid,) = set(await asyncio.gather(*(pid_of(sidecars) for _ in range(3))))
        assert pid != os.getpid()
        await gone(pid)

    asyncio.run(scene())


def test_a_child_that_crashes_or_hangs_costs_one_job(tmp_path):
    async def scene():
        sidecars = Sidecars("os", 1)
        first = await pid_of(sidecars)
        with pytest.raises(JobError, match="crashed"):
            await sidecars.call("kill", first, signal.SIGKILL, gives=int, seconds=TIMEOUT)
        second = await pid_of(sidecars)
        os.mkfifo(never_written := tmp_path / "fifo")
        with pytest.raises(TimeoutError):
            await sidecars.call("open", str(never_written), os.O_RDONLY, gives=int, seconds=0.05)
        await gone(second)

    asyncio.run(scene())


def test_the_coordinator_itself_loads_no_heavy_library():
    code = "import sys, coordinator.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"trafilatura", "lxml", "ddgs", "httpx", "markdown_it", "pygments", "latex2mathml"}
    assert heavy.isdisjoint(loaded)
