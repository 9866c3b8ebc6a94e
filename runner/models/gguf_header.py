"""Reads a GGUF's metadata. The gguf package's reader takes many seconds on a large vocabulary."""

import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import RunnerError
from runner.models.damage import check_length, unreadable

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


def read_metadata(path: Path) -> dict[str, Any]:
    """Also checks that the file is as long as its tensors need."""
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise unreadable(path, "is not a GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                metadata, needed = _Cursor(data).header()
    except OSError as error:
        raise RunnerError(f"cannot read {path}: {error.strerror}") from error
    except (
        struct.error,
        ArithmeticError,
        KeyError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise unreadable(path) from error
    check_length(path, needed)
    return metadata


class _Cursor:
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
        # A damaged count must fail now, not after gigabytes of weights were read as metadata.
        if count > min(len(self._data) - self._at, 2**26):
            raise ValueError("more items than the header can hold")

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values
