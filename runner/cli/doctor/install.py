"""Checks of this machine."""

import os
import platform
import shutil
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from runner.cli.doctor.finding import Finding
from runner.engines import choose_engine, probe_device
from runner.errors import RunnerError

_GIB = 1 << 30


def check_install(engine: str, home: Path) -> Iterator[Finding]:
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield Finding("ok", "install", f"Tutti {version('tutti-runner')}, {system}")
    yield _check_home(home)
    yield from _check_engine(engine)


def _check_home(home: Path) -> Finding:
    nearest = next(path for path in (home, *home.absolute().parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        problem = f"{nearest} is not a folder that can be written to: choose another --home"
        return Finding("FAIL", "home", problem)
    free = shutil.disk_usage(nearest).free / _GIB
    if free < 1:
        problem = f"only {free:.1f} GiB is free at {home}: make room, or responses go unstored"
        return Finding("warn", "home", problem)
    return Finding("ok", "home", f"{home}, {free:.0f} GiB free")


def _check_engine(name: str) -> Iterator[Finding]:
    try:
        engine = choose_engine(name)
    except RunnerError as error:
        if name == "auto":
            yield Finding("warn", "engine", f"{error}. A coordinator or a client needs none")
        else:
            yield Finding("FAIL", "engine", str(error))
        return
    try:
        device = probe_device(engine)
    except RunnerError as error:
        yield Finding("FAIL", "engine", str(error))
        return
    memory = f"{device.memory_free / _GIB:.1f} of {device.memory_total / _GIB:.1f} GiB free"
    yield Finding("ok", "engine", f"{engine} on {device.name}, {memory}")
    if device.warning:
        yield Finding("warn", "device", device.warning)
