import subprocess
import sys

from runner.node import cores
from runner.node.cores import BusyWorkers


def test_busy_workers_count_each_other_until_they_are_idle_or_dead(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    first, second = BusyWorkers(), BusyWorkers()
    assert (first.count_others(True), second.count_others(False)) == (0, 1)
    assert (second.count_others(True), first.count_others(True)) == (1, 1)
    assert (first.count_others(False), second.count_others(True)) == (1, 0)

    code = (
        "from runner.node.cores import BusyWorkers; worker = BusyWorkers(); "
        "print(worker.count_others(True), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as other_node:
        assert other_node.stdout.readline() == b"1\n"
        assert first.count_others(False) == 2
        other_node.kill()
    assert first.count_others(False) == 1

    monkeypatch.setattr(cores, "allowed_cpus", lambda: {998, 999})
    assert BusyWorkers().count_others(True) == 0


def test_the_cores_are_divided_evenly(monkeypatch):
    others, threads = [0, 1, 2, 20, 0], []

    class Scripted:
        def count_others(self, _):
            if not others:
                raise OSError
            return others.pop(0)

    monkeypatch.setattr(cores, "BusyWorkers", Scripted)
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    monkeypatch.setattr(cores, "_CHECK_SECONDS", 0)
    cores.share_cores(lambda: True, threads.append)
    assert threads == [8, 4, 2, 1, 8]
