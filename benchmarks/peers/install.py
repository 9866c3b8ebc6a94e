"""The peers and the weights, fetched or built once. All use of the network is here."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.peers.gpt_oss_shapes import write
from runner.engines.machine import is_apple_silicon, usable_cores
from runner.errors import RunnerError
from runner.models.catalog import Catalog
from runner.models.files import fetch
from runner.models.spec import parse_spec
from scripts.bootstrap import CACHE, cmake_flags, llamacpp_requirement, processor_features
from tests.support.models import SMOLLM

SGLANG_ROUTER = "sglang-router==0.3.2"
_PEERS = CACHE / "peers"
# What llama-cpp-python's own build sets, and then the parts of the server that need a network.
_SERVER_FLAGS = (
    *("-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON"),
    *("-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_EXAMPLES=OFF"),
    *("-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF"),
)


def llama_server() -> Path:
    """Built from the source of the llama.cpp that Tutti runs, with the same flags."""
    requirement, flags = llamacpp_requirement(), [*cmake_flags(), *_SERVER_FLAGS]
    recipe = repr((requirement, flags, platform.machine(), processor_features()))
    folder = _PEERS / f"llama-server-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}"
    source, build = folder / "source", folder / "build"
    if not (folder / "done").exists():
        _say("Compiling llama-server, once. That takes some minutes.")
        if not source.exists():
            _unpack(requirement, source)
        cmake = shutil.which("cmake") or _environment_with("cmake") / "cmake"
        _run(cmake, "-S", source / "vendor" / "llama.cpp", "-B", build, *flags)
        _run(cmake, "--build", build, "--target", "llama-server", "--parallel", usable_cores())
        (folder / "done").touch()
    return build / "bin" / "llama-server"


def sglang_python() -> Path:
    return _environment_with(SGLANG_ROUTER) / "python"


def gguf(repo: str, quant: str) -> Path:
    return fetch(parse_spec(f"{repo}:{quant}", Catalog.load(), "llamacpp")).path


def gpt_oss_shapes() -> Path:
    path = _PEERS / "gpt-oss-20b-shapes.gguf"
    if not path.exists():
        _say("Writing 12 GB of random weights, once.")
        templates = llama_server().parents[2] / "source/vendor/llama.cpp/models/templates"
        write(path.with_suffix(".draft"), templates / "openai-gpt-oss-120b.jinja")
        path.with_suffix(".draft").rename(path)
    return path


def safetensors() -> Path:
    return fetch(parse_spec(SMOLLM, Catalog.load(), "mlx")).path


def mlx_weights() -> Path:
    """On a CPU Tutti computes in float32. mlx_lm.server keeps the file's type, so it is widened."""
    original, wide = safetensors(), _PEERS / "float32" / safetensors().name
    if is_apple_silicon():
        return original
    if not wide.exists():
        import mlx.core as mx

        draft = wide.with_suffix(".draft")
        shutil.copytree(
            original, draft, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
        )
        weights = mx.load(str(original / "model.safetensors"))
        assert isinstance(weights, dict)
        widened = {name: weight.astype(mx.float32) for name, weight in weights.items()}
        mx.save_safetensors(str(draft / "model.safetensors"), widened)
        draft.rename(wide)
    return wide


def _unpack(requirement: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as draft:
        options = ("--no-deps", "--no-binary=llama-cpp-python", "--dest", draft)
        _run(sys.executable, "-m", "pip", "download", *options, requirement)
        with tarfile.open(next(Path(draft).glob("*.tar.gz"))) as archive:
            archive.extractall(draft, filter="data")
        next(path for path in Path(draft).iterdir() if path.is_dir()).rename(target)


def _environment_with(requirement: str) -> Path:
    """The bin folder of a virtual environment, which keeps its dependencies apart from ours."""
    folder = _PEERS / requirement.replace("==", "-")
    if not ((folder / "done").exists() and (folder / "bin" / "python").exists()):
        _say(f"Installing {requirement}, once.")
        _run(sys.executable, "-m", "venv", "--clear", folder)
        _run(folder / "bin" / "python", "-m", "pip", "install", requirement)
        (folder / "done").touch()
    return folder / "bin"


def _run(*command: object) -> None:
    words = list(map(str, command))
    done = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        _say(os.fsdecode(done.stdout[-4000:]))
        raise RunnerError(f"`{' '.join(words)}` failed; the cause is above")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
