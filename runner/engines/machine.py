"""What this machine can give a model, within a container's limits if there are any."""

import math
import os
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Device:
    name: str
    # Bytes that models may use: a GPU's memory, plus the host's where layers can stay there.
    memory_total: int
    memory_free: int
    warning: str = ""


def is_apple_silicon() -> bool:
    return platform.system() == "Darwin" and platform.machine() == "arm64"


def host_memory() -> tuple[int, int]:
    """Total and free bytes."""
    memory = psutil.virtual_memory()
    limit, held = _cgroup_numbers("memory.max"), _cgroup_numbers("memory.stat", "anon")
    if not limit or limit[0] >= memory.total:
        return memory.total, memory.available
    return limit[0], min(memory.available, limit[0] - sum(held))


def usable_cores() -> int:
    """Cores worth a compute thread: not hyperthreads, efficiency cores or those past a quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if is_apple_silicon():
        sysctl = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        cores = int(subprocess.run(sysctl, capture_output=True, text=True).stdout or cores)
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    if len(quota := _cgroup_numbers("cpu.max")) == 2:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def _cgroup_numbers(name: str, row: str | None = None) -> list[int]:
    try:
        lines = [line.split() for line in (_CGROUP / name).read_text().splitlines()]
    except OSError:
        return []
    return [int(w) for words in lines if row in (None, words[0]) for w in words if w.isdigit()]
