"""Every round's figures in a file, so that rows can be run apart and drawn together."""

import os
import platform
import subprocess
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import msgspec

from benchmarks.peers.install import SGLANG_ROUTER
from benchmarks.peers.pairing import Rounds
from benchmarks.peers.setup import Setup
from runner.engines.machine import usable_cores
from runner.errors import RunnerError

VERSION = 1


class Measured(msgspec.Struct):
    rounds: Rounds
    conditions: str
    smoke: bool = False  # at a tenth of the size, which no target speaks of
    seconds: float = 0.0  # that the row took


class Results(msgspec.Struct):
    version: int = VERSION
    rows: dict[str, Measured] = {}

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            results = msgspec.json.decode(path.read_bytes(), type=cls)
        except FileNotFoundError:
            return cls()
        except (OSError, msgspec.DecodeError) as error:
            raise RunnerError(f"cannot read {path} ({error}): choose another --out") from None
        if results.version != VERSION:
            raise RunnerError(f"{path} has format {results.version}: choose another --out")
        return results

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1))
        draft.replace(path)


def conditions(setup: Setup) -> str:
    parts = [
        f"{datetime.now(UTC):%Y-%m-%d}",
        f"{_processor()} with {usable_cores()} cores",
        f"{platform.system()}, Python {platform.python_version()}",
        f"threads {setup.threads}, {setup.quant}, seed {setup.seed}",
        ", ".join([*map(_release, ("llama-cpp-python", "mlx-lm")), SGLANG_ROUTER]),
    ]
    if setup.llama_flags:
        parts.append(f"llama-server {' '.join(setup.llama_flags)}")
    return "; ".join(parts).replace("==", " ")


def is_busy() -> bool:
    return os.getloadavg()[0] > usable_cores() / 2


def _release(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def _processor() -> str:
    if platform.system() == "Darwin":
        return subprocess.getoutput("/usr/sbin/sysctl -n machdep.cpu.brand_string")
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
