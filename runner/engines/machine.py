"""What this machine can give a model, within a container's limits if there are any."""

import math
import os
import platform
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_INTEL_EFFICIENCY_CPUS = Path("/sys/devices/cpu_atom/cpus")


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
        cores = int(subprocess.run(sysctl, capture_output=True, text=True, env={}).stdout or cores)
    if allowed := allowed_cpus():
        # An efficiency core has one thread, and every other thread of a step would wait for it.
        slow = _efficiency_cpus()
        fast = allowed - slow
        cores = min(max(cores - len(slow), 1), len(fast)) if fast else len(allowed)
    if len(quota := _cgroup_numbers("cpu.max")) == 2:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def allowed_cpus() -> set[int]:
    """Empty on macOS, which has no affinity."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def _efficiency_cpus() -> set[int]:
    """Linux lists them on Intel's hybrid processors, as in `16-23,26`."""
    listed = _INTEL_EFFICIENCY_CPUS.read_text() if _INTEL_EFFICIENCY_CPUS.exists() else ""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", listed)
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _cgroup_numbers(name: str, row: str | None = None) -> list[int]:
    try:
        lines = [line.split() for line in (_CGROUP / name).read_text().splitlines()]
    except OSError:
        return []
    return [int(w) for words in lines if row in (None, words[0]) for w in words if w.isdigit()]
