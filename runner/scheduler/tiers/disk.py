"""The disk tier: a file for each block, in a folder for each model, under one bound.

A file's name holds its checksum, and its time of change is its last use. So the folder is its own
index, which workers can share and anyone can empty at any moment.
"""

import os
import shutil
import tempfile
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from runner.engines.interface import LayoutError
from runner.scheduler.tiers.blocks import Block, BlockId, decode, encode

_SUFFIX = ".kv"
_LEFT_FREE = 1 << 30
_SCANS = 16  # other workers' files are counted again after each such part of the bound


class CacheFile(NamedTuple):
    used: int  # in nanoseconds
    size: int
    path: Path


def cache_files(root: Path) -> list[CacheFile]:
    """Of all models, with those half written, and the least recently used first."""
    files = []
    for path in root.glob(f"*/*{_SUFFIX}"):
        with suppress(OSError):
            state = path.stat()
            files.append(CacheFile(state.st_mtime_ns, state.st_size, path))
    return sorted(files)


class DiskTier:
    def __init__(self, root: Path, model: str, limit: int) -> None:
        self._root, self._folder, self._limit = root, root / model, limit
        self._room = 0  # bytes that may be written before the next count

    def scan(self) -> Iterator[tuple[BlockId, Path]]:
        """This model's blocks, from their headers alone."""
        try:
            self._trim(0)
            paths = list(self._folder.glob(f"[!.]*{_SUFFIX}"))
        except OSError:  # the first write reports it
            return
        for path in paths:
            try:
                with safe_open(path, "numpy") as file:
                    block_id = BlockId.from_bytes(b64decode(file.metadata()["id"]))
            except (OSError, SafetensorError, KeyError, TypeError, ValueError):
                block_id = None
            if block_id and path.name.startswith(self._stem(block_id)):
                yield block_id, path
            else:
                self.remove(path)

    def read(self, block_id: BlockId, path: Path) -> Block:
        """Raises OSError or LayoutError."""
        data = path.read_bytes()
        if path != self._path(block_id, data):
            raise LayoutError("its checksum is wrong")
        return decode(data)

    def write(self, block_id: BlockId, block: Block, used: int) -> tuple[Path | None, list[Path]]:
        """Returns the file, if it fits, and the files that made room. Raises OSError."""
        data = encode(block, {"id": b64encode(bytes(block_id)).decode()})
        for folder in (self._root.parent, self._root, self._folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        removed = self._trim(len(data), used) if len(data) > self._room else []
        if len(data) > self._room:
            return None, removed
        self._room -= len(data)
        handle, draft = tempfile.mkstemp(_SUFFIX, ".", self._folder)
        try:
            with open(handle, "wb") as file:
                file.write(data)
            os.utime(draft, ns=(used, used))
            return Path(draft).replace(self._path(block_id, data)), removed
        finally:
            self.remove(Path(draft))

    @staticmethod
    def remove(path: Path) -> None:
        with suppress(OSError):
            path.unlink()

    def _trim(self, wanted: int, used: float = float("inf")) -> list[Path]:
        """Make room for `wanted` bytes and some more, among the files last used before `used`."""
        files = cache_files(self._root)
        total = sum(file.size for file in files)
        limit = self._limit
        if wanted:
            limit = min(limit, total + shutil.disk_usage(self._root).free - _LEFT_FREE)
            if wanted > limit:
                self._room = 0
                return []
        step = max(wanted, limit // _SCANS) if wanted else 0
        removed = []
        for file in files:
            if total + step <= limit or file.used >= used:
                break
            self.remove(file.path)
            removed.append(file.path)
            total -= file.size
        self._room = min(limit - total, step)
        return removed

    def _stem(self, block_id: BlockId) -> str:
        return f"{self._folder.name[:8]}-{block_id.digest.hex()[:32]}"

    def _path(self, block_id: BlockId, data: bytes) -> Path:
        return self._folder / f"{self._stem(block_id)}-{zlib.crc32(data):08x}{_SUFFIX}"
