"""Converts safetensors models to GGUF, once, for llama.cpp."""

import hashlib
import logging
import os
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from runner.errors import RunnerError
from runner.models import filenames
from runner.models.folder import ModelFolder
from runner.models.headers import read_gguf_header

log = logging.getLogger(__name__)

VERSION = 1  # raise it when the output changes, and cached conversions are made again
DEFAULT_QUANT = "F16"
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "bert": "bert"}  # by `model_type`


class Unconvertible(RunnerError):
    """The GGUF would not behave as the original does. The message follows "because"."""


def architecture_of(folder: ModelFolder) -> str:
    """llama.cpp's name for it."""
    kind = str(folder.config.get("model_type", "unstated"))
    if kind not in _ARCHITECTURES:
        raise Unconvertible(f"its architecture is {kind}, and only llama and bert are converted")
    return _ARCHITECTURES[kind]


def cached_path(folder: Path, quant: str) -> Path:
    """Where the conversion is or will be. It moves when any of the folder's files changes."""
    names = filenames.folder_files(filenames.list_folder(folder), folder)
    states = [(folder / name).stat() for name in names if (folder / name).exists()]
    content = _digest([(state.st_size, state.st_mtime_ns) for state in states])
    place = user_cache_path("tutti") / "converted" / _digest(os.path.realpath(folder))
    return place / f"{(quant or DEFAULT_QUANT).upper()}-v{VERSION}-{content}.gguf"


def check(folder: Path, quant: str) -> None:
    """Raise Unconvertible for all that can be told without the weights."""
    from runner.models.convert.writer import plan

    plan(folder, (quant or DEFAULT_QUANT).upper())


def convert(folder: Path, quant: str, name: str) -> Path:
    target = cached_path(folder, quant)
    if _is_complete(target):
        return target
    from runner.models.convert.writer import write

    label = target.name.partition("-")[0]
    partial = target.with_name(f"{label}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_name(f"{label}.lock")):
            if not _is_complete(target):
                log.info("converting %s to GGUF (%s), once", name, label)
                try:
                    write(folder, label, partial)
                    for outdated in target.parent.glob(f"{label}-*.gguf"):
                        outdated.unlink()
                    partial.replace(target)
                finally:
                    partial.unlink(missing_ok=True)
    except OSError as error:
        raise RunnerError(
            f"cannot write the converted model to {target.parent} ({error.strerror or error}): "
            "make room there, or set XDG_CACHE_HOME"
        ) from error
    return target


def _is_complete(path: Path) -> bool:
    try:
        return bool(read_gguf_header(path))
    except RunnerError:
        return False


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
