"""Converts safetensors models to GGUF, once, for llama.cpp."""

import hashlib
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from runner.engines.llamacpp.quantize import quantize
from runner.errors import RunnerError
from runner.models.folder import ModelFolder
from runner.models.headers import read_gguf_header
from runner.models.progress import Progress

log = logging.getLogger(__name__)

VERSION = 2  # raise it when the output changes, and cached conversions are made again
# Bits for each weight, as in a model of a few billion. These estimate sizes.
BITS = {
    "F32": 32,
    "F16": 16,
    "BF16": 16,
    "Q8_0": 8.5,
    "Q6_K": 6.6,
    "Q5_K_M": 5.8,
    "Q5_K_S": 5.7,
    "Q5_1": 6.1,
    "Q5_0": 5.7,
    "Q4_K_M": 5.0,
    "Q4_K_S": 4.8,
    "Q4_1": 5.2,
    "Q4_0": 4.7,
    "IQ4_NL": 4.8,
    "IQ4_XS": 4.5,
    "Q3_K_L": 4.4,
    "Q3_K_M": 4.1,
    "Q3_K_S": 3.8,
    "Q2_K": 3.3,
}
_WITH_PROJECTOR = ("idefics3", "smolvlm")  # a Llama, and a vision encoder
# llama.cpp's name for each `model_type`.
_ARCHITECTURES = {n: n for n in ("llama", "smollm3", "qwen2", "qwen3", "bert")}
_ARCHITECTURES |= dict.fromkeys(("mistral", *_WITH_PROJECTOR), "llama")
VISION_PREFIXES = ("model.vision_model.", "model.connector.")


class Unconvertible(RunnerError):
    """The GGUF would not behave as the original does. The message follows "because"."""


def architecture_of(folder: ModelFolder) -> str:
    """llama.cpp's name for it."""
    kind = str(folder.config.get("model_type", "unstated"))
    if kind not in _ARCHITECTURES:
        known = ", ".join(sorted(_ARCHITECTURES))
        raise Unconvertible(f"its architecture is {kind}, and only {known} are converted")
    text = (folder.config.get("text_config") or {}).get("model_type", "llama")
    if kind in _WITH_PROJECTOR and text != "llama":
        raise Unconvertible(f"its text model's architecture is {text}")
    return _ARCHITECTURES[kind]


def has_projector(folder: ModelFolder) -> bool:
    return folder.config.get("model_type") in _WITH_PROJECTOR


def target_type(quant: str) -> str:
    if (name := (quant or "F16").upper()) not in BITS:
        raise Unconvertible(f"{name} cannot be made here, only {', '.join(BITS)}")
    return name


def cache_path(folder: Path, label: str) -> Path:
    """A place for what is made from a model. It moves when any of the folder's files changes."""
    states = [path.stat() for path in ModelFolder(folder).files if path.exists()]
    content = _digest([(state.st_size, state.st_mtime_ns) for state in states])
    place = user_cache_path("tutti") / "converted" / _digest(os.path.realpath(folder))
    # The version comes first, so that releases that share a cache keep each other's files.
    return place / f"v{VERSION}-{label}-{content}"


def converted_path(folder: Path, quant: str) -> Path:
    return cache_path(folder, target_type(quant)).with_suffix(".gguf")


def projector_path(folder: Path) -> Path:
    return cache_path(folder, "mmproj").with_suffix(".gguf")


def check(folder: Path, with_projector: bool) -> None:
    """Raise Unconvertible for all that can be told without the weights."""
    from runner.models.convert.writer import plan

    plan(model := ModelFolder(folder))
    if with_projector and has_projector(model):
        plan(model, projector=True)


def convert(folder: Path, quant: str, name: str, progress: Progress = lambda *_: None) -> Path:
    write = partial(_write, ModelFolder(folder), target_type(quant), progress)
    return _once(converted_path(folder, quant), f"{name} to GGUF ({target_type(quant)})", write)


def convert_projector(folder: Path, name: str, progress: Progress) -> Path:
    """Always F16: it is small, and suffers more from quantizing than the text model."""

    def write(target: Path, _: Path) -> Path:
        from runner.models.convert import writer

        writer.write(ModelFolder(folder), "F16", target, progress, projector=True)
        return target

    return _once(projector_path(folder), f"the projector of {name} to GGUF", write)


def _once(target: Path, what: str, write: Callable[[Path, Path], Path]) -> Path:
    """`write` gets two temporary paths, and returns the one that holds its result."""
    stem = target.name.rpartition("-")[0]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f"{stem}.lock")):
            if not _is_complete(target):
                log.info("converting %s, once", what)
                partials = [target.with_name(f"{stem}.{n}.partial") for n in (1, 2)]
                try:
                    for leftover in partials:  # of a conversion that was killed
                        leftover.unlink(missing_ok=True)
                    written = write(*partials)
                    with written.open("rb") as file:
                        os.fsync(file.fileno())
                    for outdated in target.parent.glob(f"{stem}-*.gguf"):
                        outdated.unlink()
                    written.replace(target)
                finally:
                    for leftover in partials:
                        leftover.unlink(missing_ok=True)
    except OSError as error:
        raise RunnerError(
            f"cannot write the converted model to {target.parent} ({error.strerror or error}): "
            "make room there, or set XDG_CACHE_HOME"
        ) from error
    return target


def _write(
    folder: ModelFolder, quant: str, progress: Progress, unquantized: Path, quantized: Path
) -> Path:
    from runner.models.convert import writer

    if BITS[quant] >= 16:
        writer.write(folder, quant, unquantized, progress)
        return unquantized
    total = round(folder.parameters * BITS[quant] / 8)
    writer.write(folder, None, unquantized, progress, spare=total)

    def report(written: int) -> None:
        progress(min(written, total - 1), total, "quantizing")

    quantize(unquantized, quantized, writer.file_type(quant).value, report)
    progress(total, total, "quantizing")
    return quantized


def _is_complete(path: Path) -> bool:
    try:
        return bool(read_gguf_header(path))
    except RunnerError:
        return False


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
