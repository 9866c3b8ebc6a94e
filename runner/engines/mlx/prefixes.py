"""The caches of sequences that have stopped, kept for prompts that start the same way."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from runner.engines.mlx.state import State

Ids = NDArray[np.int64]

_MAX_ENTRIES = 128  # each look-up reads them all, and Metal limits the number of buffers


def shared_length(one: Ids, other: Ids) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


@dataclass(eq=False)
class Entry:
    ids: Ids
    state: State
    nbytes: int


class Prefixes:
    def __init__(self) -> None:
        self.entries: list[Entry] = []  # least recently used first
        self.nbytes = 0

    def keep(self, tokens: list[int], state: State) -> None:
        ids = np.array(tokens[: state.length], np.int64)
        for entry in [e for e in self.entries if shared_length(ids, e.ids) == len(e.ids)]:
            self._remove(entry)
        self.entries.append(Entry(ids, state, state.nbytes))
        self.nbytes += self.entries[-1].nbytes

    def touch(self, entry: Entry) -> None:
        self.entries.remove(entry)
        self.entries.append(entry)

    def shrink(self, nbytes: int) -> None:
        while self.entries and (self.nbytes > nbytes or len(self.entries) > _MAX_ENTRIES):
            self._remove(self.entries[0])

    def _remove(self, entry: Entry) -> None:
        self.entries.remove(entry)
        self.nbytes -= entry.nbytes
