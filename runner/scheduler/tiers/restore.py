"""Copies a prefix from the store to the device, some blocks between steps."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from runner.engines.interface import CacheFull, Engine, LayoutError
from runner.scheduler.tiers.blocks import Block
from runner.scheduler.tiers.store import CacheStore, StoredPrefix

log = logging.getLogger(__name__)

_READ_SECONDS = 10.0  # for one block, after which the disk counts as hung
_readers = ThreadPoolExecutor(4, "cache-reader")


class Restore:
    """The next block is read on another thread while the engine takes this one."""

    def __init__(self, store: CacheStore, prefix: StoredPrefix, start: int) -> None:
        self.length = start  # that the sequence has reached
        self.complete = False
        self.tiers: list[tuple[str, int]] = []  # each block's tier and tokens
        self._store, self._prefix = store, prefix
        self._blocks = store.read_with_tiers(prefix, start)
        self._read_ahead()

    def advance(
        self, engine: Engine, sequence: int, evict: Callable[[], bool], deadline: float
    ) -> bool:
        """Returns whether it has ended, complete or not. `deadline` is by the monotonic clock."""
        while wait([self._next], max(deadline - time.monotonic(), 0)).done:
            if not (found := self._next.result()):
                return True
            self._read_ahead()
            block, tier = found
            block = block.within(self.length, block.end)
            if not self._import(engine, sequence, block, evict):
                return True
            self.tiers.append((tier, block.end - block.start))
            self.length = block.end
            usable = engine.capabilities.trims_anywhere or block.start == block.end
            self.complete = usable and self.length == self._prefix.length
            if self.complete or time.monotonic() >= deadline:
                return self.complete
        return time.monotonic() > self._give_up

    def _read_ahead(self) -> None:
        self._next: Future[tuple[Block, str] | None] = _readers.submit(next, self._blocks, None)
        self._give_up = time.monotonic() + _READ_SECONDS

    def _import(
        self, engine: Engine, sequence: int, block: Block, evict: Callable[[], bool]
    ) -> bool:
        while True:
            try:
                if block.start == block.end:
                    engine.import_checkpoint(sequence, block.end, block.tensors)
                else:
                    engine.import_tokens(sequence, *block)
                return True
            except CacheFull:
                if not evict():
                    return False
            except LayoutError as error:
                log.warning("cannot use a saved prompt (%s), so it is read again", error)
                self._store.discard(self._prefix, block.end - 1)
                return False
