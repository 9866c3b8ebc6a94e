"""Where weights come from: a Hugging Face repo, or a path on this machine."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from runner.errors import RunnerError

_REPO = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_HUB_PREFIX = re.compile(r"^(https?://)?(huggingface|hf)\.co/|^hf://")
_QUANT = re.compile(r"[\w.-]+", re.ASCII)
_NAME = re.compile(r"[^\s=]([^=]{0,198}[^\s=])?")


@dataclass(frozen=True)
class ModelSource:
    location: str | Path  # a repo, or an absolute path
    quant: str = ""

    def __str__(self) -> str:
        return f"{self.location}:{self.quant}" if self.quant else str(self.location)

    @property
    def is_repo(self) -> bool:
        return isinstance(self.location, str)

    def same_location(self, other: "ModelSource") -> bool:
        if isinstance(self.location, str) and isinstance(other.location, str):
            return self.location.casefold() == other.location.casefold()
        return self.location == other.location


def split_quant(text: str) -> tuple[str, str]:
    head, _, tail = text.rpartition(":")
    return (head, tail) if head and _QUANT.fullmatch(tail) else (text, "")


def parse_source(text: str, start: Path | None = None) -> ModelSource:
    """A path that exists wins over a repo of the same spelling."""
    if os.path.exists(whole := _absolute(text, start)):
        return ModelSource(whole)
    place, quant = split_quant(text)
    path = _absolute(place, start)
    repo = _HUB_PREFIX.sub("", place).removesuffix("/")
    if _REPO.fullmatch(repo) and not repo.endswith(".gguf") and not os.path.exists(path):
        return ModelSource(repo, quant)
    return ModelSource(path, quant)


def check_name(name: str) -> str:
    if not (_NAME.fullmatch(name) and name.isprintable()):
        raise RunnerError(
            f"{name!r} cannot be a model's `name`: use 1 to 200 printable characters, without '='"
        )
    return name


def _absolute(text: str, start: Path | None) -> Path:
    # Links stay: in Hugging Face's cache they carry the file's name and lead to its siblings.
    return Path(os.path.abspath((start or Path()) / os.path.expanduser(text)))
