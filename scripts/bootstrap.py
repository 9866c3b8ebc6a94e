"""Install Tutti into the running environment, with llama.cpp built for this machine.

bootstrap.py [EXTRA ...]    of mlx, llamacpp, dev; `auto` is the engines that suit the machine
"""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tutti"
AMD_GPUS = Path("/sys/class/kfd/kfd/topology/nodes")


def pip(*arguments: str | Path, **environment: str) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
    if subprocess.run(command, env=os.environ | environment).returncode:
        sys.exit(f"Set-up failed at `pip {arguments[0]}`; the cause is above.")


def output_of(program: str, *arguments: str) -> str:
    if not (path := shutil.which(program)):
        return ""
    return subprocess.run([path, *arguments], capture_output=True, text=True).stdout


def cuda_compiler() -> str | None:
    return shutil.which(os.environ.get("CUDACXX", "nvcc")) or shutil.which(
        "/usr/local/cuda/bin/nvcc"
    )


def builds_amx_with_gcc() -> bool:
    arguments = ("-march=native", "-dM", "-E", "-x", "c++", os.devnull)
    macros = output_of(os.environ.get("CXX", "c++"), *arguments).split()
    return "__AMX_INT8__" in macros and "__clang__" not in macros


def cmake_flags() -> list[str]:
    flags = ["-DGGML_RPC=ON"]
    if builds_amx_with_gcc():
        # Some releases drop most of the tile configuration as dead stores, and ggml then crashes.
        flags.append("-DCMAKE_CXX_FLAGS=-fno-dse")
    if "GPU " in output_of("nvidia-smi", "-L"):
        if compiler := cuda_compiler():
            flags += ["-DGGML_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={compiler}"]
        else:
            print("Found an NVIDIA GPU but no nvcc, so building for the CPU.")
            print("To use the GPU, install the CUDA toolkit and run `make setup`.")
    return flags + os.environ.get("CMAKE_ARGS", "").split()


def processor_features() -> str:
    """The build is tuned to the processor, so another one must not reuse it."""
    if platform.system() == "Darwin":
        return output_of("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string")
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def gpu_targets() -> list[str]:
    """ggml compiles its kernels only for the GPUs that are present, and links to one toolkit."""
    nvidia = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    toolkit = output_of(cuda_compiler() or "nvcc", "--version") if nvidia else ""
    amd = output_of("cat", os.devnull, *map(str, AMD_GPUS.glob("*/properties")))  # some are denied
    targets = {*nvidia.split(), *re.findall(r"gfx_target_version [1-9]\d*", amd)}
    return [*sorted(targets), *re.findall(r"release [\d.]+", toolkit)]


def llamacpp_requirement() -> str:
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    return str(next(line for line in extras["llamacpp"] if line.startswith("llama-cpp-python")))


def llamacpp_wheel() -> Path:
    """pip's own cache ignores CMake flags, so it could hand back a build without CUDA or RPC."""
    requirement, flags = llamacpp_requirement(), cmake_flags()
    recipe = repr((requirement, flags, platform.machine(), processor_features(), *gpu_targets()))
    folder = CACHE / "wheels" / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    if not any(folder.glob("*.whl")):
        print("Compiling llama.cpp, once. That takes some minutes.", flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=folder) as output,
            tempfile.TemporaryDirectory() as scratch,
        ):
            # Copied, since CMAKE_ARGS cannot hold a path with a space.
            trim = shutil.copy(ROOT / "scripts" / "llamacpp.cmake", scratch)
            pip(
                *("wheel", "--no-deps", "--no-cache-dir", "--no-binary=llama-cpp-python"),
                *("--wheel-dir", output, requirement),
                CMAKE_ARGS=" ".join([*flags, f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={trim}"]),
            )
            built = next(Path(output).glob("*.whl"))
            built.rename(folder / built.name)
    return next(folder.glob("*.whl"))


def main() -> None:
    apple = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    suited = ["mlx", "llamacpp"] if apple else ["llamacpp"]
    extras = {extra for name in sys.argv[1:] for extra in (suited if name == "auto" else [name])}
    if "llamacpp" in extras:
        pip("install", "--no-deps", "--force-reinstall", llamacpp_wheel())
    print("Installing Tutti and its dependencies.", flush=True)
    pip("install", "--editable", f"{ROOT}[{','.join(sorted(extras))}]" if extras else ROOT)


if __name__ == "__main__":
    main()
