"""Reads the header of a GGUF or safetensors file, and checks that the file is complete.

The gguf package's reader takes many seconds on a large vocabulary.
"""

import math
import mmap
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from runner.errors import RunnerError

_LFS_POINTER = b"version https://git-lfs"
_MAX_SAFETENSORS_HEADER = 100_000_000  # the format's own limit
_PARSE_ERRORS = (struct.error, ArithmeticError, KeyError, RecursionError, TypeError, ValueError)
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Strings:
    """An array of strings, each decoded only when it is asked for."""

    data: bytes
    starts: Sequence[int]  # of each string's length prefix, and then the end

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> str:
        start, end = self.starts[index] + _LENGTH.size, self.starts[index + 1]
        return self.data[start:end].decode(errors="replace")


class Tensor(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int


class _Entry(msgspec.Struct):
    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


def read_gguf_header(path: Path) -> dict[str, Any]:
    with _open(path) as file:
        if file.read(4) != b"GGUF":
            raise _unreadable(path, "is not a GGUF file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            metadata, needed = _GgufReader(data).header()
    _check_length(path, needed)
    return metadata


def read_safetensors_header(path: Path) -> dict[str, Tensor]:
    with _open(path) as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= _MAX_SAFETENSORS_HEADER else b""
        entries = msgspec.json.decode(header, type=dict[str, _Entry | None])
    found = {name: entry for name, entry in entries.items() if entry and name != "__metadata__"}
    start = 8 + length
    _check_length(path, start + max((e.data_offsets[1] for e in found.values()), default=0))
    return {n: Tensor(path, e.dtype, e.shape, start + e.data_offsets[0]) for n, e in found.items()}


@contextmanager
def _open(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise RunnerError(f"cannot read {path}: {error.strerror}") from error
    except _PARSE_ERRORS as error:
        raise _unreadable(path, "is corrupt or cut short") from error


def _check_length(path: Path, needed: int) -> None:
    if (size := path.stat().st_size) < needed:
        raise _unreadable(path, f"is cut short ({size:,} of {needed:,} bytes)")


def _unreadable(path: Path, reason: str) -> RunnerError:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return RunnerError(f"{path} only points to the weights: run `git lfs pull` beside it")
    return RunnerError(f"{path} {reason}: download it again")


class _GgufReader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = len(b"GGUF")

    def header(self) -> tuple[dict[str, Any], int]:
        """The metadata, and the least size of the whole file."""
        version, tensors, keys = self._unpack("IQQ")
        if version not in (2, 3):
            raise ValueError("an unknown version")
        self._check_count(max(keys, tensors))
        metadata = {self._value(_STRING): self._value(*self._unpack("I")) for _ in range(keys)}
        weights = max((self._tensor_end() for _ in range(tensors)), default=0)
        padding = -self._at % metadata.get("general.alignment", 32) if tensors else 0
        return metadata, self._at + padding + weights

    def _tensor_end(self) -> int:
        from gguf import GGML_QUANT_SIZES

        self._value(_STRING)
        (rank,) = self._unpack("I")
        if not 0 < rank <= 4:
            raise ValueError("a tensor of impossible rank")
        *shape, kind, offset = self._unpack(f"{rank}QIQ")
        # The engine may know a newer type than the gguf package does.
        block, block_bytes = GGML_QUANT_SIZES.get(kind, (1, 0))
        return int(offset + math.prod(shape) // block * block_bytes)

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._strings(1)[0]
        if kind != _ARRAY:
            return self._unpack(_SCALARS[kind])[0]
        kind, count = self._unpack("IQ")
        self._check_count(count)
        if kind == _ARRAY:
            return [self._value(kind) for _ in range(count)]
        return self._strings(count) if kind == _STRING else self._unpack(f"{count}{_SCALARS[kind]}")

    def _strings(self, count: int) -> Strings:
        data, first, length_at = self._data, self._at, _LENGTH.unpack_from
        starts, size = [0], 0
        for _ in range(count):
            size += 8 + length_at(data, first + size)[0]
            starts.append(size)
        self._check_count(size)
        self._at += size
        return Strings(data[first : self._at], starts)

    def _check_count(self, count: int) -> None:
        # A corrupt count must fail now, not after gigabytes of weights were read as metadata.
        if count > min(len(self._data) - self._at, 2**26):
            raise ValueError("more items than the header can hold")

    def _unpack(self, fields: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{fields}", self._data, self._at)
        self._at += struct.calcsize(f"<{fields}")
        return values
