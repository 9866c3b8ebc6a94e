"""One llama.cpp context: evaluating batches, and editing the sequences in its KV cache."""

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import Chunk
from runner.engines.llamacpp import native
from runner.engines.llamacpp.limits import Limits
from runner.engines.llamacpp.positions import PlacedImage, position

MAX_DRAFT_TOKENS = 63

State = NDArray[np.uint8]

_PARTIAL = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
FIRST_CELLS = 2048
_FLASH = {
    # On wherever the device can do it. Forcing it would move attention to the CPU elsewhere.
    None: llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}


class Context:
    def __init__(
        self,
        model: int,
        limits: Limits,
        threads: int,
        pooling: int | None = None,
        first_cells: int | None = None,
        flash: bool | None = None,
        overrides: Mapping[str, int] | None = None,
    ) -> None:
        """`pooling` makes it an embedding model's. A pool with `first_cells` grows from those."""
        self._model, self._max_cells, self._hidden = model, limits.cells, limits.hidden
        self.vocabulary: int = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(model)
        )
        self.window: int = llama_cpp.llama_model_n_swa(model)
        hybrid = llama_cpp.llama_model_is_hybrid(model)
        self.recurrent: bool = hybrid or llama_cpp.llama_model_is_recurrent(model)

        self._images: dict[int, list[PlacedImage]] = {}  # by sequence
        self._rolled_back: set[int] = set()  # sequences that may be on an earlier recurrent state

        params = self._params = llama_cpp.llama_context_default_params()
        params.n_seq_max = limits.sequences
        # A batch is computed in one piece. In a second piece, a sliding window could overwrite
        # cells that are needed again once a rejected draft in the first is taken back.
        params.n_batch = params.n_ubatch = limits.batch_size
        params.n_threads = params.n_threads_batch = threads
        if pooling is None:
            params.n_outputs_max = min(limits.sequences + MAX_DRAFT_TOKENS, limits.batch_size)
        else:
            params.embeddings, params.pooling_type = True, pooling
        params.kv_unified, params.swa_full, params.no_perf = True, False, True
        params.flash_attn_type, params.n_rs_seq = _FLASH[flash], limits.rollback
        for name, value in (overrides or {}).items():
            setattr(params, name, value)
        # Without a pool, a build that lacks OpenMP, as a Mac's does, starts threads for each batch.
        self._threads = native.thread_pool(threads)
        # llama.cpp makes the windows' own pool no larger than the main one.
        self._min_cells = self.window * limits.sequences + limits.batch_size
        try:
            self._open(first_cells or limits.cells)
        except native.LoadError:
            native.free_thread_pool(self._threads)
            raise
        self.batch_size: int = llama_cpp.llama_n_ubatch(self.pointer)
        self.rollback: int = llama_cpp.llama_n_rs_seq(self.pointer)  # 0 if the model cannot

    @property
    def trims_anywhere(self) -> bool:
        return not (self.recurrent or self.window)

    @property
    def threads(self) -> int:
        return int(self._params.n_threads)

    def _open(self, cells: int) -> None:
        self._params.n_ctx = min(max(cells, self._min_cells), self._max_cells)
        self.pointer = llama_cpp.llama_init_from_model(self._model, self._params)
        if not self.pointer:
            raise native.LoadError(native.last_failure())
        native.attach_thread_pool(self.pointer, self._threads, None)
        for layer in self._hidden:
            if layer < llama_cpp.llama_model_n_layer(self._model):
                llama_cpp.llama_set_embeddings_layer_inp(self.pointer, layer, True)
            else:
                llama_cpp.llama_set_embeddings_nextn(self.pointer, True, False)
        self.cells: int = llama_cpp.llama_n_ctx(self.pointer)
        self._memory = llama_cpp.llama_get_memory(self.pointer)
        self._batch = llama_cpp.llama_batch_ext_init(self.pointer)

    def _free(self) -> None:
        llama_cpp.llama_batch_ext_free(self._batch)
        llama_cpp.llama_free(self.pointer)

    def grow(self) -> bool:
        """Move all sequences to a pool of twice the size, if the limit allows it.

        llama.cpp zeroes a pool, so a large one would be resident from the start.
        """
        if (cells := self.cells) >= self._max_cells:
            return False
        # The last step is the larger one, so that the old and the new pool stay near the limit.
        self.resize(2 * cells if 3 * cells < self._max_cells else self._max_cells)
        return True

    def resize(self, cells: int) -> None:
        """Move all sequences to a new pool that can hold them, which closes the gaps too."""
        before = self.cells
        for sequence in list(self._rolled_back):
            self._settle(sequence)
        state = np.empty(llama_cpp.llama_state_get_size(self.pointer), np.uint8)
        llama_cpp.llama_state_get_data(self.pointer, _bytes(state), len(state))
        self._free()
        try:
            self._open(cells)
        except native.LoadError:
            self._max_cells = before
            self._open(before)
        if not llama_cpp.llama_state_set_data(self.pointer, _bytes(state), len(state)):
            raise RuntimeError(f"llama.cpp lost the KV cache: {native.last_failure()}")

    def evaluate(
        self, chunks: Iterable[Chunk], attach: Callable[[int], None] | None = None
    ) -> bool:
        """Compute a batch. False means that the KV cache is full, and nothing has changed.

        `attach` may add to the batch's rows.
        """
        batch, place = self._batch, ctypes.c_int32()
        native.batch_clear(batch)
        for chunk in chunks:
            row, start = 0, self.position(chunk.sequence, chunk.start)
            for place.value, token in enumerate(chunk.tokens, start):
                row = native.batch_add(batch, chunk.sequence, token)
                native.batch_set_position(batch, row, place)
            for output in range(chunk.outputs):
                native.batch_set_output(batch, row - output, True)
        if attach:
            attach(batch)
        return self._process()

    def evaluate_embeddings(self, rows: NDArray[np.float32]) -> bool:
        """Compute sequence 0 from its start, with these rows in place of its tokens' own."""
        native.batch_clear(self._batch)
        for place, row in enumerate(rows):
            data = row.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            llama_cpp.llama_batch_ext_add_embd(
                self._batch, 0, llama_cpp.llama_embd(data, 1, len(row))
            )
            native.batch_set_position(self._batch, place, ctypes.c_int32(place))
            native.batch_set_output(self._batch, place, True)
        return self._process()

    def _process(self) -> bool:
        status = native.process(self.pointer, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, self._batch)
        if status not in (0, native.KV_FULL):
            raise RuntimeError(f"llama.cpp failed with status {status}: {native.last_failure()}")
        return bool(status == 0)

    def logits(self, outputs: int) -> NDArray[np.float32]:
        """Wait for the batch, and return its outputs in order. They last until the next batch."""
        return _floats_at(native.get_logits(self.pointer) or 0, outputs, self.vocabulary)

    def hidden_states(self, rows: int) -> NDArray[np.float32]:
        """Those that `Limits.hidden` names, side by side, for the last batch's first tokens."""
        shape = rows, llama_cpp.llama_model_n_embd_out(self._model)
        layers = [
            llama_cpp.llama_get_embeddings_layer_inp(self.pointer, layer)
            if layer < llama_cpp.llama_model_n_layer(self._model)
            else llama_cpp.llama_get_embeddings_nextn(self.pointer)
            for layer in self._hidden
        ]
        return np.hstack([np.ctypeslib.as_array(layer, shape) for layer in layers])

    def truncate(self, sequence: int, length: int) -> None:
        if self.rollback and length:
            self._rolled_back.add(sequence)
        else:
            self._rolled_back.discard(sequence)
        native.sequence_remove(self._memory, sequence, self.position(sequence, length), -1)
        self._copy_images(sequence, sequence, length)

    def share(self, source: int, target: int, length: int) -> None:
        """Give `target` at least the first cells of `source`. Nothing is copied."""
        # Some recurrent caches abort on a part of a sequence.
        self.share_cells(source, target, 0, -1 if self.recurrent else self.position(source, length))
        self._copy_images(source, target, length)

    def share_cells(self, source: int, target: int, start: int, end: int) -> None:
        """Add the cells between two positions to `target`, and replace its recurrent state."""
        self._settle(source)
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, start, end)

    def _settle(self, sequence: int) -> None:
        """llama.cpp only notes a rollback, and a sequence that shared the state would not know."""
        if sequence in self._rolled_back:
            self._rolled_back.remove(sequence)
            self.restore(sequence, self.save(sequence))

    def position(self, sequence: int, index: int) -> int:
        return position(self.images(sequence), index)

    def images(self, sequence: int) -> Sequence[PlacedImage]:
        return self._images.get(sequence, ())

    def add_image(self, sequence: int, image: PlacedImage) -> None:
        self._images.setdefault(sequence, []).append(image)

    def _copy_images(self, source: int, target: int, length: int) -> None:
        self._images[target] = [image for image in self.images(source) if image.end <= length]

    def min_length(self, sequence: int, length: int) -> int:
        """llama.cpp trims a sliding window anywhere without complaint, and gives wrong logits."""
        if self.recurrent:
            return length
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, sequence) if self.window else 0
        skipped = length - self.position(sequence, length)
        return min(length, oldest + skipped + self.window - 1) if oldest else 0

    def save(self, sequence: int, whole: bool = False) -> State:
        """Copy out a sequence's window or recurrent state, or else the `whole` of it."""
        flags = 0 if whole else _PARTIAL
        size = llama_cpp.llama_state_seq_get_size_ext(self.pointer, sequence, flags)
        state = np.empty(size, np.uint8)
        llama_cpp.llama_state_seq_get_data_ext(self.pointer, _bytes(state), size, sequence, flags)
        return state

    def restore(self, sequence: int, state: State, whole: bool = False) -> bool:
        """False means that there was no room, and the sequence has lost what this replaces."""
        read = llama_cpp.llama_state_seq_set_data_ext(
            self.pointer, _bytes(state), len(state), sequence, 0 if whole else _PARTIAL
        )
        if not read:
            native.last_failure()  # or it would be given as the cause of a later one
        return bool(read)

    def set_threads(self, threads: int) -> None:
        self._params.n_threads = self._params.n_threads_batch = threads
        llama_cpp.llama_set_n_threads(self.pointer, threads, threads)

    def warm_up(self) -> int:
        """Compute a batch, so that a lack of memory shows now and not in the first reply.

        Returns how many tokens it leaves in sequence 0.
        """
        try:
            self.evaluate([Chunk(0, 0, [0, 0, 0], 2)])
        except RuntimeError as error:
            raise native.LoadError(str(error)) from None
        llama_cpp.llama_synchronize(self.pointer)
        # Some compressed caches cannot be trimmed either, and only trying tells.
        trimmed = not self.recurrent and native.sequence_remove(self._memory, 0, 2, -1)
        self.recurrent |= not trimmed
        return 2 if trimmed else 3

    def close(self) -> None:
        self._free()
        native.free_thread_pool(self._threads)


@lru_cache
def _floats_at(address: int, rows: int, columns: int) -> NDArray[np.float32]:
    floats = (ctypes.c_char * (rows * columns * 4)).from_address(address)
    return np.frombuffer(memoryview(floats), np.float32).reshape(rows, columns)


def _bytes(array: State) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
