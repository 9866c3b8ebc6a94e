"""Checks of this machine, and of what the coordinator reports."""

import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from runner.engines import choose_engines
from runner.errors import RunnerError
from runner.node.launcher import probe_device

_GIB = 1 << 30


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warn", "FAIL"]
    subject: str
    text: str  # unless all is well, the cause and the cure


def check_install(engine: str, home: Path) -> Iterator[Finding]:
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield Finding("ok", "install", f"Tutti {version('tutti-runner')}, {system}")
    yield _check_home(home)
    yield from _check_engines(engine)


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


def _check_engines(name: str) -> Iterator[Finding]:
    try:
        engines = choose_engines(name)
    except RunnerError as error:
        if name == "auto":
            yield Finding("warn", "engine", f"{error}. A coordinator or a client needs none")
        else:
            yield Finding("FAIL", "engine", str(error))
        return
    for engine in engines:
        yield from _check_device(engine)


def _check_device(engine: str) -> Iterator[Finding]:
    try:
        device = probe_device(engine)
    except RunnerError as error:
        yield Finding("FAIL", "engine", str(error))
        return
    memory = f"{device.memory_free / _GIB:.1f} of {device.memory_total / _GIB:.1f} GiB free"
    yield Finding("ok", "engine", f"{engine} on {device.name}, {memory}")
    if device.warning:
        yield Finding("warn", "device", device.warning)


def check_cluster(url: str, cluster: Any) -> Iterator[Finding]:
    names = ", ".join(node["name"] for node in cluster["nodes"])
    if names:
        yield Finding("ok", "coordinator", f"{url} answers, with the nodes {names}")
    else:
        cure = "`runner keys` on its machine prints the line that adds one"
        yield Finding("FAIL", "coordinator", f"{url} answers, but no node has joined: {cure}")
    if cluster["coordinator"]["store"] == "redis-down":
        problem = "the coordinator cannot write to Redis: start it, or correct --redis"
        yield Finding("FAIL", "redis", problem)
    for refusal in cluster["refusals"]:
        node = refusal["node"] or "a node"
        yield Finding("warn", node, f"was refused at {refusal['address']}: {refusal['reason']}")
    for warning in cluster.get("warnings", ()):
        yield Finding("warn", "cluster", warning)
    for node in cluster["nodes"]:
        yield from _check_node(node)


def _check_node(node: Any) -> Iterator[Finding]:
    name, ours = node["name"], version("tutti-runner")
    if node["version"] not in ("", ours):
        problem = f"runs Tutti {node['version']} and this machine {ours}: upgrade the older"
        yield Finding("warn", name, problem)
    if node["draining"]:
        yield Finding("warn", name, "is drained: `runner drain --undo` lets it take requests again")
    for offer in node["offers"] + node["catalog"]:
        if offer["error"]:
            yield Finding("FAIL", f"{offer['model']} on {name}", offer["error"])
    for worker in node["workers"]:
        if worker["state"] == "stalled":
            problem = "its engine has stopped making steps: see the node's log, and restart it"
            yield Finding("FAIL", f"{worker['model']} on {name}", problem)
