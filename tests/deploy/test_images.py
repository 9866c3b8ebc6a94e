import re
import tomllib

import pytest

from tests.deploy.containers import IMAGES, Image, instructions
from tests.support.models import ROOT

WORKERS = ["tutti-worker-cpu", "tutti-worker-cuda"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_runs_as_a_numbered_user_that_it_makes(name):
    user = Image.named(name).user
    assert int(user) > 0
    assert any(f"useradd --uid {user} " in text for _, text in instructions(name))


@pytest.mark.parametrize("name", WORKERS)
def test_llamacpp_is_the_pinned_release_and_not_tuned_to_the_build_machine(name):
    (build,) = [text for _, text in instructions(name) if "CMAKE_ARGS" in text]
    assert {"-DGGML_NATIVE=OFF", "-DGGML_RPC=ON"} <= set(re.findall(r"-D\w+=\w+", build))
    assert ("-DGGML_CUDA=ON" in build) == name.endswith("cuda")
    pattern = re.search(r"grep -o '(.*)' pyproject.toml", build)[1]
    (found,) = re.findall(pattern, (ROOT / "pyproject.toml").read_text())
    assert found in PROJECT["project"]["optional-dependencies"]["llamacpp"]


def test_the_cuda_worker_starts_as_the_cpu_worker_does():
    assert Image.named("tutti-worker-cuda") == Image.named("tutti-worker-cpu")


def test_a_build_sees_what_the_wheel_needs_and_nothing_else():
    rules = re.findall(r"(?m)^[^#\n].*", (ROOT / ".dockerignore").read_text())
    allowed = [rule[1:] for rule in rules if rule.startswith("!")]
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = [*(path.split("/")[0] for path in packages), PROJECT["project"]["readme"]]
    assert rules[0] == "*"
    assert set(allowed) == {*needed, "pyproject.toml", "scripts/llamacpp.cmake"}
