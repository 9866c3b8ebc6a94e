import asyncio
import os

import psutil

from runner.node import awake
from runner.node.tasks import running


def test_a_mac_stays_awake_only_while_it_has_work(monkeypatch, tmp_path):
    program, calls = tmp_path / "caffeinate", tmp_path / "calls"
    program.write_text(f'#!/bin/sh\necho $$ "$@" > {calls}\nexec sleep 600\n')
    program.chmod(0o755)
    monkeypatch.setattr(awake, "_CAFFEINATE", program)
    monkeypatch.setattr(awake, "_CHECK_SECONDS", 0.001)
    monkeypatch.setattr(awake, "_LINGER_CHECKS", 5)

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.01)

    async def scene():
        work = []
        async with asyncio.timeout(120), running(awake.keep_awake(lambda: bool(work))):
            await asyncio.sleep(0.05)
            assert not calls.exists()
            work.append("a request")
            await until(lambda: calls.exists() and calls.read_text())
            pid, *arguments = calls.read_text().split()
            assert arguments == ["-i", "-w", str(os.getpid())]
            await asyncio.sleep(0.05)
            assert psutil.pid_exists(int(pid))
            work.clear()
            await until(lambda: not psutil.pid_exists(int(pid)))

    asyncio.run(scene())
