"""One llama.cpp context: evaluating batches, and editing the sequences in its KV cache."""

import ctypes
import sys
import time
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from runner.engines.llamacpp import native, pages

# A batch is computed in one piece. In a second piece, a sliding window could overwrite cells that
# are needed again once a wrong guess in the first is taken back.
BATCH_ROWS = 512
DRAFT_ROWS = 63

State = NDArray[np.uint8]

_KV_FULL = 1
_PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class Run(NamedTuple):
    """Successive tokens of one sequence in a batch."""

    sequence: int
    position: int
    tokens: Sequence[int]
    outputs: int  # how many of the last tokens get logits


class Context:
    def __init__(
        self, model: int, cells: int, sequences: int, threads: int, embedding: bool = False
    ) -> None:
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_seq_max = cells, sequences
        # An embedding model reads its whole input at once.
        params.n_batch = params.n_ubatch = cells if embedding else BATCH_ROWS
        params.n_outputs_max = 0 if embedding else sequences + DRAFT_ROWS
        params.n_threads = params.n_threads_batch = threads
        params.embeddings = embedding
        params.kv_unified, params.swa_full, params.no_perf = True, False, True
        # On wherever the device can do it. Forcing it would move attention to the CPU elsewhere.
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO
        self.pointer = llama_cpp.llama_init_from_model(model, params)
        if not self.pointer:
            raise native.LoadError(native.last_failure())
        # Without a pool, a build that lacks OpenMP, as a Mac's does, starts threads for each batch.
        self._threads = native.thread_pool(threads)
        native.attach_thread_pool(self.pointer, self._threads, None)
        self.memory = llama_cpp.llama_get_memory(self.pointer)
        self._batch = llama_cpp.llama_batch_ext_init(self.pointer)
        self.cells: int = llama_cpp.llama_n_ctx(self.pointer)
        self.rows: int = llama_cpp.llama_n_ubatch(self.pointer)
        self.sequences = sequences
        self.vocabulary: int = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(model)
        )
        self.window: int = llama_cpp.llama_model_n_swa(model)
        hybrid = llama_cpp.llama_model_is_hybrid(model)
        self.recurrent: bool = hybrid or llama_cpp.llama_model_is_recurrent(model)

    @property
    def forgets(self) -> bool:
        """Whether going on destroys state that an earlier position needs."""
        return self.recurrent or self.window > 0

    def evaluate(self, runs: Iterable[Run]) -> bool:
        """Compute a batch. False means that the KV cache is full, and nothing has changed."""
        batch, position = self._batch, ctypes.c_int32()
        native.batch_clear(batch)
        for run in runs:
            row = 0
            for position.value, token in enumerate(run.tokens, run.position):
                row = native.batch_add(batch, run.sequence, token)
                native.batch_set_position(batch, row, position)
            for output in range(run.outputs):
                native.batch_set_output(batch, row - output, True)
        status = native.process(self.pointer, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch)
        if status not in (0, _KV_FULL):
            raise RuntimeError(f"llama.cpp failed with status {status}: {native.last_failure()}")
        return bool(status == 0)

    def logits(self, outputs: int) -> NDArray[np.float32]:
        """Wait for the batch, and return its outputs in order. They last until the next batch."""
        return _floats_at(native.get_logits(self.pointer) or 0, outputs, self.vocabulary)

    def truncate(self, sequence: int, length: int) -> None:
        native.sequence_remove(self.memory, sequence, length, -1)

    def share(self, source: int, target: int, length: int) -> None:
        """Give `target` the first cells of `source`. Nothing is copied."""
        llama_cpp.llama_memory_seq_cp(self.memory, source, target, 0, length)

    def shortest_rewind(self, sequence: int, length: int) -> int:
        """The least length that a sequence can be cut to and go on exactly.

        llama.cpp cuts a sliding window anywhere without complaint, and then gives wrong logits.
        """
        if self.recurrent:
            return length
        oldest = llama_cpp.llama_memory_seq_pos_min(self.memory, sequence) if self.window else 0
        return min(length, oldest + self.window - 1) if oldest else 0

    def save(self, sequence: int) -> State:
        """Copy out the part of a sequence that gets forgotten: its window or recurrent state."""
        size = llama_cpp.llama_state_seq_get_size_ext(self.pointer, sequence, _PARTIAL)
        state = np.empty(size, np.uint8)
        llama_cpp.llama_state_seq_get_data_ext(
            self.pointer, _bytes(state), size, sequence, _PARTIAL
        )
        return state

    def restore(self, sequence: int, state: State) -> bool:
        """False means that there was no room, and the sequence must be cleared."""
        return bool(
            llama_cpp.llama_state_seq_set_data_ext(
                self.pointer, _bytes(state), len(state), sequence, _PARTIAL
            )
        )

    def warm_up(self, on_host: bool) -> None:
        """Compute a batch, so that a lack of memory shows now and not in the first reply."""
        try:
            self.evaluate([Run(0, 0, [0, 0], 2)])
        except RuntimeError as error:
            raise native.LoadError(str(error)) from None
        llama_cpp.llama_synchronize(self.pointer)
        # Some compressed caches cannot be cut either, and only trying tells.
        self.recurrent |= not native.sequence_remove(self.memory, 0, 1, -1)
        if on_host and sys.platform == "linux":
            for tensor in native.cache_tensors(self.memory):
                pages.release(native.tensor_data(tensor), native.tensor_bytes(tensor))
        self.truncate(0, 0)

    def seconds_for(self, rows: int) -> float:
        """Time a step of one sequence, in a cache that is empty."""
        began = time.perf_counter()
        self.evaluate([Run(0, 0, [row % self.vocabulary for row in range(rows)], rows)])
        self.logits(rows)
        seconds = time.perf_counter() - began
        self.truncate(0, 0)
        return seconds

    def close(self) -> None:
        llama_cpp.llama_batch_ext_free(self._batch)
        llama_cpp.llama_free(self.pointer)
        native.free_thread_pool(self._threads)


@lru_cache
def _floats_at(address: int, rows: int, columns: int) -> NDArray[np.float32]:
    floats = (ctypes.c_char * (rows * columns * 4)).from_address(address)
    return np.frombuffer(memoryview(floats), np.float32).reshape(rows, columns)


def _bytes(array: State) -> object:
    return array.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
