"""Blocks as a stream of small, checksummed messages."""

import time
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from runner.scheduler.tiers.blocks import Block, decode, encode
from tutti_proto.transfer_pb2 import CacheChunk
from tutti_proto.transfers import CHUNK_BYTES

MAX_BLOCK_BYTES = 1 << 30


class TransferError(Exception):
    """A transfer cannot go on. That costs a prefill."""


def _first_checksum(tokens: Sequence[int], cache_salt: str) -> int:
    """So that a stream for another prompt or another salt fails at its first chunk."""
    return zlib.crc32(cache_salt.encode() + np.array(tokens, "<u4").tobytes())


def write_chunks(
    blocks: Iterable[Block | None], tokens: Sequence[int], cache_salt: str
) -> Iterator[CacheChunk]:
    """None ends a wait, which the reader leaves out of the bandwidth."""
    checksum = _first_checksum(tokens, cache_salt)
    for block in blocks:
        if block is None:
            yield CacheChunk()
            continue
        data = encode(block)
        for start in range(0, len(data), CHUNK_BYTES):
            part = data[start : (end := start + CHUNK_BYTES)]
            checksum = zlib.crc32(part, checksum)
            yield CacheChunk(data=part, checksum=checksum, ends_block=end >= len(data))
    yield CacheChunk(done=True)


class ChunkReader:
    """Iterates over a stream's blocks, and times them. Raises TransferError and LayoutError."""

    def __init__(self, chunks: Iterable[CacheChunk], tokens: Sequence[int], salt: str) -> None:
        self.bytes = 0
        self.seconds = 0.0
        self._chunks = chunks
        self._checksum = _first_checksum(tokens, salt)

    def __iter__(self) -> Iterator[Block]:
        block, previous = bytearray(), time.perf_counter()
        for chunk in self._chunks:
            if chunk.error:
                raise TransferError(f"the source failed: {chunk.error:.200}")
            if chunk.done and not block:
                return
            now = time.perf_counter()
            if data := chunk.data:
                self.bytes += len(data)
                self.seconds += now - previous
                self._checksum = zlib.crc32(data, self._checksum)
                if chunk.checksum != self._checksum:
                    raise TransferError("a chunk's checksum is wrong")
                if len(block) + len(data) > MAX_BLOCK_BYTES:
                    raise TransferError("a block is too large")
                block += data
            previous = now
            if chunk.ends_block:
                yield decode(bytes(block))
                block.clear()
        raise TransferError("the stream was cut")
