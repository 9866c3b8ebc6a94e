"""`make setup`, on faked platforms."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def provide(tmp_path, monkeypatch):
    """`provide(name, script)` adds a program to an otherwise bare PATH."""
    (folder := tmp_path / "bin").mkdir()
    for name in ("make", "cat", "sh"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("PYTHON", "MAKEFLAGS", "HOMEBREW_PREFIX", "CXX", "CUDACXX", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)

    def write(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return write


def make_venv(folder, *arguments):
    """The script's fixed folders are moved, so that this machine's own Pythons are not found."""
    (folder / "scripts").mkdir(exist_ok=True)
    script = Path(shutil.copy(ROOT / "scripts/find-python.sh", folder / "scripts"))
    script.write_text(script.read_text().replace("/opt/", "/none/").replace("/usr/", "/none/"))
    command = ["make", "-sf", ROOT / "Makefile", ".venv/bin/pip", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_make_finds_a_newer_python_or_prints_the_line_that_gets_one(provide, tmp_path):
    provide("uname", "echo Darwin")
    provide("python3", "exit 1")
    failed = make_venv(tmp_path)
    assert failed.returncode and "brew install python@" in failed.stderr
    provide("python3.12", '[ "$1" = -c ] || echo "3.12 $*"')
    assert make_venv(tmp_path).stdout == "3.12 -m venv .venv\n"
    assert "python3 is not Python 3.11" in make_venv(tmp_path, "PYTHON=python3").stderr


@pytest.fixture
def bootstrap(provide, tmp_path):
    """The script, whose pip only records its calls and leaves an empty wheel."""
    spec = importlib.util.spec_from_file_location("bootstrap", ROOT / "scripts/bootstrap.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))

    def pip(*arguments, **_):
        module.calls.append(arguments)
        if arguments[0] == "wheel":
            Path(arguments[-2], "built.whl").touch()

    module.calls, module.pip, module.AMD_GPUS = [], pip, tmp_path / "kfd"
    return module


@pytest.mark.parametrize(
    ("system", "machine", "extras"),
    [("Darwin", "arm64", "[llamacpp,mlx]"), ("Linux", "x86_64", "[llamacpp]")],
)
def test_a_mac_gets_both_engines(bootstrap, monkeypatch, system, machine, extras):
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr("sys.argv", ["bootstrap.py", "auto"])
    bootstrap.main()
    assert bootstrap.calls[-1][-1].endswith(extras)


@pytest.mark.parametrize(
    ("macros", "needed"),
    [("__GNUC__ __AMX_INT8__", True), ("__GNUC__", False), ("__clang__ __AMX_INT8__", False)],
)
def test_gcc_keeps_the_stores_that_amx_needs(bootstrap, provide, macros, needed):
    provide("c++", f"printf '#define %s 1\\n' {macros}")
    assert ("-DCMAKE_CXX_FLAGS=-fno-dse" in bootstrap.cmake_flags()) == needed


def test_a_wheel_is_reused_only_for_the_same_gpu_and_toolkit(bootstrap, provide):
    def wheel_for(capability, toolkit):
        provide("nvidia-smi", f'[ "$1" = -L ] && echo "GPU 0" || echo {capability}')
        provide("nvcc", f"echo Cuda compilation tools, release {toolkit}, V1")
        return bootstrap.llamacpp_wheel()

    first = wheel_for("8.6", "12.4")
    assert wheel_for("8.6", "12.4") == first
    assert len(bootstrap.calls) == 1
    wheels = {first, wheel_for("12.0", "12.4"), wheel_for("8.6", "13.0")}
    (bootstrap.AMD_GPUS / "1").mkdir(parents=True)
    (bootstrap.AMD_GPUS / "1/properties").write_text("simd_count 96\ngfx_target_version 110000\n")
    assert len({*wheels, wheel_for("8.6", "12.4")}) == 4
