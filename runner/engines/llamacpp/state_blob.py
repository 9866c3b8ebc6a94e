"""The bytes of `llama_state_seq_get_data`, which have no version and no documentation.

This follows `state_write` in llama-kv-cache.cpp and llama-memory-recurrent.cpp of the pinned
release. No other module reads or builds them. After a header come up to three sections: full
attention, the sliding window and the recurrent state. A partial blob lacks the first.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import LayoutError
from runner.engines.kv_layout import BFLOAT16, FLOAT16, FLOAT32, INT32

Blob = NDArray[np.uint8]
Rows = NDArray[Any]  # one for each cell

EXTRA_WORDS = 3  # a cell's column, row and token, which M-RoPE and n-gram embeddings need

_HEADER = struct.pack("=I", 0xAF143CD8)  # then a sequence id, which reading ignores
_BODY = 8
_ONE_STREAM = struct.pack("=I", 1)
_TYPES: dict[int, np.dtype[Any]] = {0: FLOAT32, 1: FLOAT16, 30: BFLOAT16}  # by ggml's number


class Cells(NamedTuple):
    labels: NDArray[np.int32]  # each one's position, and any extra words
    matrices: list[Rows]  # every layer's keys, and then every layer's values


class _Reader:
    def __init__(self, blob: Blob) -> None:
        self.rest = blob

    def array(self, dtype: np.dtype[Any], *shape: int) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if not 0 <= size <= len(self.rest):
            raise LayoutError("llama.cpp's state ends too soon")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken.view(dtype).reshape(shape)

    def take(self, size: int) -> bytes:
        return self.array(np.dtype(np.uint8), size).tobytes()

    def number(self) -> int:
        return int(self.array(INT32, 1)[0])

    def expect(self, header: bytes) -> None:
        if self.take(len(header)) != header:
            raise LayoutError("llama.cpp's state has an unknown header")

    def expect_end(self) -> None:
        if len(self.rest):
            raise LayoutError("llama.cpp's state has an unknown section")


class Matrix(NamedTuple):
    """One layer's keys, values or recurrent state."""

    header: bytes
    dtype: np.dtype[Any]
    width: int
    transposed: bool  # as values are without flash attention

    @classmethod
    def learn(cls, reader: _Reader, count: int, transposed: bool = False) -> "Matrix":
        header = reader.take(12)
        kind, *_, size = struct.unpack("=iII" if transposed else "=iQ", header)
        if (dtype := _TYPES.get(kind)) is None:
            raise LayoutError(f"llama.cpp's state has ggml's type {kind}")
        width = size if transposed else size // dtype.itemsize
        reader.array(dtype, count, width)
        return cls(header, dtype, width, transposed)

    def read(self, reader: _Reader, count: int) -> Rows:
        reader.expect(self.header)
        if self.transposed:
            return reader.array(self.dtype, self.width, count).T
        return reader.array(self.dtype, count, self.width)

    def write(self, rows: Rows, count: int) -> list[Any]:
        if rows.shape != (count, self.width) or rows.dtype != self.dtype:
            raise LayoutError(f"llama.cpp's state cannot take {rows.dtype} {rows.shape}")
        return [self.header, np.ascontiguousarray(rows.T if self.transposed else rows)]


class AttentionSection(NamedTuple):
    header: bytes
    extra_words: int
    keys: list[Matrix]
    values: list[Matrix]  # none with MLA

    @classmethod
    def learn(cls, reader: _Reader) -> "AttentionSection":
        reader.expect(_ONE_STREAM)
        count = reader.number()
        # The fourth word is the second cell's position, which is 1, or the first one's row.
        extra_words = 0 if _Reader(reader.rest).array(INT32, 4)[3] else EXTRA_WORDS
        reader.array(INT32, count, 3 + extra_words)
        header = reader.take(16)
        transposed, layers, _, _ = struct.unpack("=4I", header)
        keys = [Matrix.learn(reader, count) for _ in range(layers)]
        values = [Matrix.learn(reader, count, bool(transposed)) for _ in keys if len(reader.rest)]
        return cls(header, extra_words, keys, values)

    def read(self, reader: _Reader) -> Cells:
        """They come in the pool's order."""
        reader.expect(_ONE_STREAM)
        if not (count := reader.number()):
            raise LayoutError("llama.cpp holds none of these tokens")
        words = reader.array(INT32, count, 3 + self.extra_words)
        reader.expect(self.header)
        matrices = [matrix.read(reader, count) for matrix in self.keys + self.values]
        return Cells(np.delete(words, [1, -1], axis=1), matrices)

    def write(self, cells: Cells) -> list[Any]:
        count = len(cells.labels)
        # A position, how many sequences have the cell, any extra words, and a sequence id.
        words = np.zeros((count, 3 + self.extra_words), INT32)
        words[:, 0], words[:, 1], words[:, 2:-1] = cells.labels[:, 0], 1, cells.labels[:, 1:]
        pieces = [_ONE_STREAM, struct.pack("=I", count), words, self.header]
        for matrix, rows in zip(self.keys + self.values, cells.matrices, strict=True):
            pieces += matrix.write(rows, count)
        return pieces


class RecurrentSection(NamedTuple):
    header: bytes
    matrices: list[Matrix]

    @classmethod
    def learn(cls, reader: _Reader) -> "RecurrentSection":
        _skip_recurrent_cell(reader)
        section = cls(reader.take(8), [])
        while len(reader.rest):
            section.matrices.append(Matrix.learn(reader, 1))
        return section

    def read(self, reader: _Reader) -> list[Rows]:
        _skip_recurrent_cell(reader)
        reader.expect(self.header)
        return [matrix.read(reader, 1) for matrix in self.matrices]

    def write(self, position: int, state: Sequence[Rows]) -> list[Any]:
        pieces = [struct.pack("=IiI", 1, position, 0), self.header]
        for matrix, rows in zip(self.matrices, state, strict=True):
            pieces += matrix.write(rows, 1)
        return pieces


def _skip_recurrent_cell(reader: _Reader) -> None:
    reader.expect(struct.pack("=I", 1))
    reader.number()  # its position
    reader.expect(struct.pack("=I", 0))


class BlobFormat:
    """One context's sections. Every header that it writes is one that llama.cpp wrote."""

    def __init__(self, whole: Blob, partial: Blob, empty: Blob, has_window: bool) -> None:
        """From the blobs of a few tokens of text, and the partial one of an empty sequence."""
        self.empty = empty
        self.full = self.window = self.recurrent = None
        full_size = len(whole) - len(partial)
        if not np.array_equal(whole[_BODY + full_size :], partial[_BODY:]):
            raise LayoutError("llama.cpp's state has its sections in an unknown order")
        if full_size:
            reader = _open(whole[: _BODY + full_size])
            self.full = AttentionSection.learn(reader)
            reader.expect_end()
        reader = _open(partial)
        if has_window:
            self.window = AttentionSection.learn(reader)
        if len(reader.rest):
            self.recurrent = RecurrentSection.learn(reader)

    def read_tokens(self, whole: Blob) -> Cells:
        assert self.full
        return self.full.read(_open(whole))

    def write_tokens(self, cells: Cells) -> Blob:
        """A whole blob, with nothing in its window or recurrent state."""
        assert self.full
        return _join([*self.full.write(cells), self.empty[_BODY:]])

    def read_checkpoint(self, partial: Blob) -> tuple[Cells | None, list[Rows]]:
        reader = _open(partial)
        window = self.window.read(reader) if self.window else None
        state = self.recurrent.read(reader) if self.recurrent else []
        reader.expect_end()
        return window, state

    def write_checkpoint(self, window: Cells | None, position: int, state: Sequence[Rows]) -> Blob:
        pieces = self.window.write(window) if self.window and window else []
        return _join(pieces + (self.recurrent.write(position, state) if self.recurrent else []))


def _open(blob: Blob) -> _Reader:
    reader = _Reader(blob)
    reader.expect(_HEADER)
    reader.number()
    return reader


def _join(pieces: list[Any]) -> Blob:
    return np.frombuffer(b"".join([_HEADER, bytes(4), *pieces]), np.uint8)
