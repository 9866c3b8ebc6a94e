"""A sequence's state in blocks: their names, which follow from their content, and their bytes."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from runner.engines.interface import LayoutError, MediaSpan, Tensors
from runner.engines.kv_layout import VERSION

BLOCK_TOKENS = 128
ID_BYTES = 8
_HASH_BYTES = 32
_RANGE = "tutti.range"  # the layout's version, start and end


class CacheKey(Protocol):
    tokens: list[int]
    media: Sequence[MediaSpan]
    cache_salt: str


class Block(NamedTuple):
    """Tokens from a multiple of BLOCK_TOKENS, or with `start == end`, a checkpoint."""

    start: int
    end: int
    tensors: Tensors

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def within(self, start: int, end: int) -> "Block":
        if self.start == self.end:
            return self
        start, end = max(start, self.start), min(end, self.end)
        rows = slice(start - self.start, end - self.start)
        return Block(start, end, {name: tensor[rows] for name, tensor in self.tensors.items()})


class BlockId(NamedTuple):
    parent: bytes  # the hash of the salt and of all earlier blocks
    ids: bytes  # of this block's tokens, or of those before a checkpoint
    checkpoint: bool = False

    def __bytes__(self) -> bytes:
        return bytes([self.checkpoint]) + self.parent + self.ids

    @classmethod
    def from_bytes(cls, data: bytes) -> "BlockId":
        return cls(data[1 : 1 + _HASH_BYTES], data[1 + _HASH_BYTES :], data[:1] == b"\1")

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(bytes(self)).digest()


class BlockChain:
    """The block ids of one text."""

    def __init__(self, key: CacheKey) -> None:
        ids = np.array(key.tokens, "<i8")
        for span in key.media:  # every image has the same placeholder tokens
            digest = hashlib.sha256(b"%d " % (span.end - span.start) + span.digest).digest()
            ids[span.start : span.end] = -1 - (int.from_bytes(digest[:ID_BYTES]) >> 1)
        self._ids = ids.tobytes()
        self._parents = [hashlib.sha256(key.cache_salt.encode()).digest()]
        for end in range(BLOCK_TOKENS, len(ids), BLOCK_TOKENS):
            self._parents.append(self.id_of(end - BLOCK_TOKENS, end).digest)

    def id_of(self, start: int, end: int) -> BlockId:
        index = (end - 1) // BLOCK_TOKENS
        ids = self._ids[index * BLOCK_TOKENS * ID_BYTES : end * ID_BYTES]
        return BlockId(self._parents[index], ids, start == end)


def block_ranges(length: int) -> list[tuple[int, int]]:
    return [(at, min(at + BLOCK_TOKENS, length)) for at in range(0, length, BLOCK_TOKENS)]


def encode(block: Block, metadata: dict[str, str] | None = None) -> bytes:
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in block.tensors.items()}
    tensors[_RANGE] = np.array([VERSION, block.start, block.end], np.int64)
    return safetensors.numpy.save(tensors, metadata)


def decode(data: bytes) -> Block:
    try:
        tensors = safetensors.numpy.load(data)
        version, start, end = map(int, tensors.pop(_RANGE))
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise LayoutError(f"it is not a block of a KV cache ({error})") from None
    if version != VERSION:
        raise LayoutError(f"its layout has version {version}, and this Tutti reads {VERSION}")
    aligned = start % BLOCK_TOKENS == 0 and 0 <= start < end <= start + BLOCK_TOKENS
    whole = all(tensor.shape[:1] == (end - start,) for tensor in tensors.values())
    if not (0 < start == end or (aligned and whole)):
        raise LayoutError(f"its tensors do not hold the tokens from {start} to {end}")
    return Block(start, end, tensors)
