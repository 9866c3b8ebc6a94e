"""The engines, behind one interface. Importing this package imports neither library."""

import json
import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from runner.engines.machine import Device, is_apple_silicon
from runner.errors import RunnerError

if TYPE_CHECKING:
    from runner.engines.interface import Engine, EngineSettings

_PACKAGES = {"mlx": ("mlx", "mlx_lm", "llguidance"), "llamacpp": ("llama_cpp", "llguidance")}
ENGINES = tuple(_PACKAGES)


def choose_engine(name: str) -> str:
    """Resolve `auto`, and make sure that the engine is installed."""
    suited = ("mlx", "llamacpp") if is_apple_silicon() else ("llamacpp", "mlx")
    candidates = suited if name == "auto" else (name,)
    for engine in candidates:
        if all(find_spec(package) for package in _PACKAGES[engine]):
            return engine
    raise RunnerError(
        f"the {candidates[0]} engine is not installed: in Tutti's folder, run `make setup` or "
        f"`pip install '.[{candidates[0]}]'`"
    )


def probe_device(engine: str) -> Device:
    """Ask in a process of its own, so that the caller holds no GPU context."""
    command = [sys.executable, "-P", "-m", "runner.engines.probe", engine]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1]
        raise RunnerError(f"the {engine} engine cannot start ({reason}): install it again")
    return Device(**json.loads(done.stdout.splitlines()[-1]))


def worker_environment(engine: str) -> dict[str, str]:
    """A worker's environment: what its engine needs, and none of the cluster's secrets."""
    secrets = ("TUTTI_JOIN_TOKEN", "TUTTI_API_KEY", "TUTTI_ADMIN_KEY", "TUTTI_KEY", "TUTTI_REDIS")
    environment = {name: value for name, value in os.environ.items() if name not in secrets}
    if engine == "mlx":
        environment |= import_module("runner.engines.mlx.environment").worker_environment()
    return environment


def load_engine(engine: str, path: Path, settings: "EngineSettings") -> "Engine":
    loaded: Engine = import_module(f"runner.engines.{engine}.engine").load(path, settings)
    return loaded
