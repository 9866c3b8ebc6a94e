"""The wheel, unpacked and run far from the checkout."""

import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from configparser import ConfigParser
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.models import ANSWER, ROOT, answer_from, small_model
from tests.support.processes import Server

PACKAGES = {"coordinator": ROOT, "parsers": ROOT, "runner": ROOT, "tutti_proto": ROOT / "proto"}
# What only the extras install.
ENGINE_PACKAGES = ("llama_cpp", "llguidance", "mlx", "tokenizers", "transformers")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        archive.extractall(folder / "unpacked")
    return folder / "unpacked"


def install(wheel, folder, without=()):
    """An environment of the wheel and this one's libraries, which knows nothing of the checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "tutti" not in entry.name and not entry.name.startswith(without):
            (site / entry.name).symlink_to(entry)
    for entry in wheel.iterdir():
        (site / entry.name).symlink_to(entry)
    points = ConfigParser()
    points.read(next(wheel.glob("*.dist-info")) / "entry_points.txt")
    for name, target in points["console_scripts"].items():
        module, function = target.split(":")
        (folder / "bin" / name).write_text(f"from {module} import {function}\n{function}()\n")
    return folder / "bin"


def serve(programs, name, *arguments):
    environment = {"PYTHONPATH": ""}
    return Server(programs / name, *arguments, prefix=[programs / "python"], env=environment)


def test_it_holds_every_file_of_its_packages(wheel):
    def files(base, package):
        found = (path for path in (base / package).rglob("*") if path.is_file())
        return {path.relative_to(base) for path in found if "__pycache__" not in path.parts}

    for package, base in PACKAGES.items():
        assert files(wheel, package) == files(base, package)
    assert {path.name for path in wheel.iterdir() if path.suffix != ".dist-info"} == set(PACKAGES)


def test_a_coordinator_without_engines_serves_a_node_and_the_dashboard(wheel, tmp_path):
    bare = install(wheel, tmp_path / "bare", ENGINE_PACKAGES)
    whole = install(wheel, tmp_path / "whole")
    with ExitStack() as held:
        server = held.enter_context(serve(bare, "coordinator"))
        flags = ("--engine", "llamacpp", "--threads", 1, "--model", f"m={small_model()}")
        node = held.enter_context(serve(whole, "runner", *flags, "--join", server.address))
        node.wait_for(lambda: server.http.get("/ready").is_success)
        assert answer_from(server) == ANSWER
        assert Path(node.workers()[0].cmdline()[0]).is_relative_to(whole)

        assets = re.findall(r'"(/?static/[^"]+)"', server.http.get("/").text)
        assert assets and all(server.http.get(path).is_success for path in assets)
        drawn = server.http.post("/api/dashboard/markdown", json={"text": "**bold**"})
        assert "strong" in drawn.raise_for_status().text


def test_without_an_engine_the_commands_load_and_a_node_says_what_to_install(wheel, tmp_path):
    bare = install(wheel, tmp_path / "bare", ENGINE_PACKAGES)
    options = {"cwd": tmp_path, "capture_output": True, "text": True}
    options["env"] = os.environ | {"PYTHONPATH": ""}
    # The list of commands imports each of them.
    assert "service" in subprocess.run([bare / "python", bare / "runner", "-h"], **options).stdout
    refused = subprocess.run([bare / "python", bare / "runner"], **options)
    assert refused.returncode == 1
    assert "engine is not installed" in refused.stderr
