"""The index of the blocks in RAM and on disk. Safe to use from any thread.

A block enters RAM, and a thread writes it through to disk. Both tiers drop the least recently used
text first, and from its tail, since a block is of no use without those before it.
"""

import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.engines.interface import LayoutError, outside_media
from runner.scheduler.tiers.blocks import (
    BLOCK_TOKENS,
    ID_BYTES,
    Block,
    BlockChain,
    BlockId,
    CacheKey,
    block_ranges,
)
from runner.scheduler.tiers.disk import DiskTier

log = logging.getLogger(__name__)

_WRITE_BUFFER = 256 << 20  # blocks may wait in RAM for the disk, however small the RAM tier is
_WAIT_SECONDS = 10.0


@dataclass(eq=False)
class _Entry:
    id: BlockId
    used: int = 0  # in nanoseconds, less its place in the text
    block: Block | None = None
    path: Path | None = None
    from_peer: bool = False  # until it is first restored


class Part(NamedTuple):
    start: int
    end: int
    entry: _Entry


@dataclass
class StoredPrefix:
    """How much of a text the store holds."""

    chain: BlockChain
    length: int = 0
    parts: list[Part] = field(default_factory=list)  # a checkpoint is the last
    used: int = field(default_factory=time.time_ns)


class CacheStore:
    def __init__(self, ram_bytes: int, disk: DiskTier | None, trims_anywhere: bool) -> None:
        self._ram_limit, self._disk, self._trims_anywhere = ram_bytes, disk, trims_anywhere
        self._changed = threading.Condition()
        self._children: dict[bytes, dict[BlockId, _Entry]] = {}  # by parent
        self._in_ram: set[_Entry] = set()  # and free to be dropped from it
        self._on_disk: dict[Path, _Entry] = {}
        self._ram_bytes = self._unwritten_bytes = 0
        self._writer = ThreadPoolExecutor(1, "cache-writer")
        self._warned = False
        for block_id, path in disk.scan() if disk else ():
            self._on_disk[path] = entry = _Entry(block_id, path=path)
            self._children.setdefault(block_id.parent, {})[block_id] = entry

    @property
    def persists(self) -> bool:
        return self._disk is not None

    def has_room(self) -> bool:
        """False while the disk is too far behind."""
        return self._unwritten_bytes < max(self._ram_limit, _WRITE_BUFFER)

    def wait_for_room(self) -> bool:
        with self._changed:
            return self._changed.wait_for(self.has_room, _WAIT_SECONDS)

    def match(self, key: CacheKey, limit: int) -> StoredPrefix:
        """The longest prefix, of at most `limit` tokens, that a sequence can go on from."""
        prefix, checkpoint = StoredPrefix(BlockChain(key)), None
        with self._changed:
            for start, end in block_ranges(limit):
                wanted = prefix.chain.id_of(start, end)
                shared, entry = self._closest(wanted)
                if entry:
                    prefix.parts.append(Part(start, start + shared, entry))
                    checkpoint = self._last_checkpoint(wanted, start, shared) or checkpoint
                if shared < BLOCK_TOKENS:
                    break
            if self._trims_anywhere and prefix.parts:
                prefix.length = outside_media(key.media, prefix.parts[-1].end)
            elif checkpoint:
                prefix.length = checkpoint.end
            prefix.parts = [part for part in prefix.parts if part.start < prefix.length]
            prefix.parts += [checkpoint] if checkpoint else []
            self._touch(prefix, prefix.parts)
        return prefix

    def missing(
        self, prefix: StoredPrefix, ranges: Iterable[tuple[int, int]]
    ) -> list[tuple[int, int]]:
        """The blocks and checkpoints that the store lacks. The others count as used."""
        with self._changed:
            found = {at: self._holder(prefix.chain.id_of(*at)) for at in ranges}
            self._touch(prefix, [Part(*at, entry) for at, entry in found.items() if entry])
        return [at for at, entry in found.items() if not entry]

    def read(self, prefix: StoredPrefix, start: int) -> Iterator[Block]:
        """The blocks that hold the prefix from `start` on. It ends early if one is lost."""
        return (block for block, _ in self.read_with_tiers(prefix, start))

    def read_with_tiers(self, prefix: StoredPrefix, start: int) -> Iterator[tuple[Block, str]]:
        for first, end, entry in prefix.parts if start < prefix.length else ():
            if end <= start:
                continue
            block, path, tier = entry.block, entry.path, "ram"
            try:
                if not block and self._disk and path:
                    block, tier = self._disk.read(entry.id, path), "disk"
            except (OSError, LayoutError) as error:
                if not isinstance(error, FileNotFoundError):
                    log.warning("cannot use %s (%s), so its prompt is read again", path, error)
            if not block:
                return self.discard(prefix, end - 1)
            tier, entry.from_peer = "peer" if entry.from_peer else tier, False
            yield block.within(first, min(end, prefix.length)), tier

    def put(self, prefix: StoredPrefix, block: Block, from_peer: bool = False) -> None:
        """Add a block of the text that `prefix` was matched for. Check for room first."""
        block_id = prefix.chain.id_of(block.start, block.end)
        entry = _Entry(block_id, prefix.used - block.end, block, from_peer=from_peer)
        with self._changed:
            if self._holder(block_id):
                return
            for other in list(self._children.get(block_id.parent, {}).values()):
                if _extends(block_id, other.id):
                    self._remove(other)
            self._children.setdefault(block_id.parent, {})[block_id] = entry
            if self._disk:
                self._unwritten_bytes += block.nbytes
                self._writer.submit(self._write, self._disk, entry, block)
            else:
                self._keep_in_ram(entry, block)

    def discard(self, prefix: StoredPrefix, start: int) -> None:
        """Forget a prefix from `start` on, so that it is saved anew."""
        with self._changed:
            for part in prefix.parts:
                if part.end > start:
                    self._remove(part.entry)

    def flush(self) -> None:
        """Wait until the disk has all that was put."""
        self._writer.submit(lambda: None).result()

    def _closest(self, wanted: BlockId) -> tuple[int, _Entry | None]:
        """The block that shares the most tokens with this one, and how many."""
        siblings = self._children.get(wanted.parent, {})
        if wanted in siblings:
            return len(wanted.ids) // ID_BYTES, siblings[wanted]
        most, closest = 0, None
        for other, entry in siblings.items():
            if not other.checkpoint and (shared := _shared_tokens(wanted.ids, other.ids)) > most:
                most, closest = shared, entry
        return most, closest

    def _last_checkpoint(self, wanted: BlockId, start: int, shared: int) -> Part | None:
        if self._trims_anywhere:
            return None
        ids = wanted.ids[: shared * ID_BYTES]
        found = {
            start + len(other.ids) // ID_BYTES: entry
            for other, entry in self._children[wanted.parent].items()
            if other.checkpoint and ids.startswith(other.ids)
        }
        return Part(max(found), max(found), found[max(found)]) if found else None

    def _holder(self, wanted: BlockId) -> _Entry | None:
        siblings = self._children.get(wanted.parent, {})
        longer = (entry for other, entry in siblings.items() if _extends(other, wanted))
        return siblings.get(wanted) or next(longer, None)

    def _touch(self, prefix: StoredPrefix, parts: list[Part]) -> None:
        for _, end, entry in parts:
            entry.used = max(entry.used, prefix.used - end)
        if self._disk and parts:
            self._writer.submit(self._touch_files, [part.entry for part in parts])

    def _touch_files(self, entries: list[_Entry]) -> None:
        for entry in entries:
            if path := entry.path:
                try:
                    os.utime(path, ns=(entry.used, entry.used))
                except OSError:
                    self._lose_files([path])

    def _write(self, disk: DiskTier, entry: _Entry, block: Block) -> None:
        path: Path | None = None
        try:
            path, removed = disk.write(entry.id, block, entry.used)
            self._lose_files(removed)
        except OSError as error:
            if not self._warned:
                log.warning("cannot save prompts (%s): fix that, or pass --cache-disk 0", error)
            self._warned = True
        finally:
            with self._changed:
                self._unwritten_bytes -= block.nbytes
                if entry.block:
                    if path:
                        entry.path, self._on_disk[path] = path, entry
                    self._keep_in_ram(entry, block)
                elif path:  # it was removed meanwhile
                    disk.remove(path)
                self._changed.notify_all()

    def _lose_files(self, paths: list[Path]) -> None:
        with self._changed:
            for entry in filter(None, (self._on_disk.pop(path, None) for path in paths)):
                entry.path = None
                if not entry.block:
                    self._remove(entry)

    def _keep_in_ram(self, entry: _Entry, block: Block) -> None:
        self._in_ram.add(entry)
        self._ram_bytes += block.nbytes
        while self._ram_bytes > self._ram_limit:
            oldest = min(self._in_ram, key=lambda entry: entry.used)
            if oldest.path:
                self._drop_from_ram(oldest)
            else:
                self._remove(oldest)

    def _drop_from_ram(self, entry: _Entry) -> None:
        if entry in self._in_ram and entry.block:
            self._in_ram.remove(entry)
            self._ram_bytes -= entry.block.nbytes
        entry.block = None

    def _remove(self, entry: _Entry) -> None:
        self._drop_from_ram(entry)
        if entry.path:
            self._on_disk.pop(entry.path, None)
            self._writer.submit(DiskTier.remove, entry.path)
            entry.path = None
        siblings = self._children.get(entry.id.parent, {})
        if siblings.get(entry.id) is entry:
            del siblings[entry.id]
            if not siblings:
                del self._children[entry.id.parent]


def _extends(longer: BlockId, shorter: BlockId) -> bool:
    return not (longer.checkpoint or shorter.checkpoint) and longer.ids.startswith(shorter.ids)


def _shared_tokens(one: bytes, other: bytes) -> int:
    count = min(len(one), len(other)) // ID_BYTES
    differing = np.frombuffer(one, np.int64, count) != np.frombuffer(other, np.int64, count)
    return int(differing.argmax()) if differing.any() else count
