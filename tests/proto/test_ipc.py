"""Modules of the standard library serve as jobs."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.processes import wait_for
from tutti_proto.ipc import Crashed, JobError, LimitExceeded, child_environment
from tutti_proto.ipc.pool import Pool

TIMEOUT = 120


def pid_of(pool):
    return pool.call_async("getpid", gives=int, seconds=TIMEOUT)


def wait_until_ended(pid):
    wait_for(lambda: not psutil.pid_exists(pid), "the child to end")


def test_children_are_shared_and_leave_when_idle():
    async def scene():
        pool = Pool("os", 1, idle_seconds=2)
        (pid,) = set(await asyncio.gather(*(pid_of(pool) for _ in range(3))))
        assert pid != os.getpid()
        wait_until_ended(pid)

    asyncio.run(scene())


def test_a_child_that_cannot_start_leaves_the_pool_free(monkeypatch):
    monkeypatch.setattr("tutti_proto.ipc.pool._WAIT_FOR_BUSY_SECONDS", 2 * TIMEOUT)
    pool = Pool("os", 1, idle_seconds=0.2)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(sys, "executable", os.devnull)
        pool.call("getpid", gives=int, seconds=TIMEOUT)
    assert pool.call("getpid", gives=int, seconds=TIMEOUT) != os.getpid()


def test_a_burst_of_short_jobs_waits_for_one_child(monkeypatch):
    monkeypatch.setattr("tutti_proto.ipc.pool._WAIT_FOR_BUSY_SECONDS", TIMEOUT)

    async def scene():
        pool = Pool("os", 8, idle_seconds=TIMEOUT)
        assert len(set(await asyncio.gather(*(pid_of(pool) for _ in range(8))))) == 1
        pool.close()

    asyncio.run(scene())


def test_a_child_that_crashes_or_hangs_costs_one_job(tmp_path):
    async def scene():
        pool = Pool("os", 1)
        first = await pid_of(pool)
        with pytest.raises(Crashed, match="crashed"):
            await pool.call_async("kill", first, signal.SIGKILL, gives=int, seconds=TIMEOUT)
        second = await pid_of(pool)
        os.mkfifo(never_written := tmp_path / "fifo")
        with pytest.raises(TimeoutError):
            await pool.call_async("open", never_written, os.O_RDONLY, gives=int, seconds=0.5)
        wait_until_ended(second)
        third = await pid_of(pool)
        with pytest.raises(TimeoutError):
            pool.call("open", never_written, os.O_RDONLY, gives=int, seconds=0.5)
        wait_until_ended(third)

    asyncio.run(scene())


@pytest.mark.parametrize(
    ("limit", "code", "reason"),
    [
        ({"cpu_seconds": 0.1}, "while True: pass", "more than 0.1 seconds"),
        ({"memory": 64 << 20}, "x = b'x' * 2**27\nwhile True: pass", "more than 64 MiB"),
    ],
)
def test_a_job_is_held_to_its_limits_and_the_next_one_runs(limit, code, reason):
    pool = Pool("builtins", 1, **limit)
    with pytest.raises(LimitExceeded, match=reason):
        pool.call("exec", code, gives=None)
    assert pool.call("abs", -(2**40), gives=int) == 2**40
    with pytest.raises(JobError, match="surrogates"):
        pool.call("chr", 0xD800, gives=str)
    pool.close()


def test_a_pickle_from_a_child_is_not_loaded(tmp_path):
    code = (
        "import sys, multiprocessing.connection as c; end = c.Connection(int(sys.argv[-1])); "
        f"end.send_bytes(b'cos\\nmkdir\\n(V{tmp_path}/made\\ntR.')"
    )
    with pytest.raises(Crashed):
        Pool("builtins", 1, quiet=True).call("exec", code, gives=None)
    assert not (tmp_path / "made").exists()


def test_a_child_gets_only_the_variables_that_it_needs(monkeypatch):
    for name in ("TUTTI_API_KEY", "HF_TOKEN", "DATABASE_URL", "CUDA_HOME", "CUDA_API_KEY"):
        monkeypatch.setenv(name, "marked")
    pool = Pool("os", 1)
    assert "marked" not in psutil.Process(pool.call("getpid", gives=int)).environ().values()
    pool.close()
    assert [n for n, v in child_environment("CUDA_.*").items() if v == "marked"] == ["CUDA_HOME"]


def test_a_busy_child_ends_with_its_parent():
    job = "import os, time; os.kill(os.getppid(), 9); time.sleep(600)"
    code = f"import tutti_proto.ipc.pool as p; p.Pool('builtins', 1).call('exec', {job!r}, gives=0)"
    # The child shares the parent's stderr, so this returns only once both have ended.
    done = subprocess.run([sys.executable, "-c", code], stderr=subprocess.PIPE, timeout=TIMEOUT)
    assert done.returncode == -signal.SIGKILL


def test_the_coordinator_itself_loads_no_heavy_library():
    code = "import sys, coordinator.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"trafilatura", "lxml", "ddgs", "httpx", "markdown_it", "pygments", "latex2mathml"}
    assert heavy.isdisjoint(loaded)
