"""How a damaged weights file is reported, whatever its format."""

from pathlib import Path

from runner.errors import RunnerError

_LFS_POINTER = b"version https://git-lfs"


def unreadable(path: Path, fault: str = "is corrupt or cut short") -> RunnerError:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return RunnerError(f"{path} only points to the weights: run `git lfs pull` beside it")
    return RunnerError(f"{path} {fault}: download it again")


def check_length(path: Path, needed: int) -> None:
    if (size := path.stat().st_size) < needed:
        raise unreadable(path, f"is cut short ({size:,} of {needed:,} bytes)")
