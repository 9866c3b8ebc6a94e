"""MTP and EAGLE-3 heads: one layer that drafts from the model's hidden states.

The head's cell `n` is computed from token `n` and the model's state at token `n - 1`. For a draft
token, the head's own output stands in for that state. Its sequences have the ids of the model's,
and are forked and trimmed with them. Where states are missing, as for an image or a restored
prompt, the head starts anew after the gap.
"""

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import CacheFull, Chunk, DraftRow, EngineRequest
from runner.engines.llamacpp import native
from runner.engines.llamacpp.context import Context
from runner.engines.llamacpp.limits import Limits

Floats = NDArray[np.float32]

KEPT_STATES = 64  # for each sequence, besides those of the last step
_BATCH_SIZE = 128  # EAGLE-3's encoder reserves logits for each token


@dataclass
class _Sequence:
    computed: int = 0  # the last cell that was computed from a true state
    states: list[Floats] = field(default_factory=list)  # the model's, from token `computed` on
    output: Floats | None = None  # the head's latest state


class Head:
    needs_states = True

    def __init__(
        self,
        weights: int,
        target: int,
        eagle: bool,
        limits: Limits,
        threads: int,
        first_cells: int | None,
        flash: bool | None,
    ) -> None:
        """`weights` is the `target` itself for its own MTP layers. Raises LoadError."""
        self._eagle = eagle
        self._sequences: defaultdict[int, _Sequence] = defaultdict(_Sequence)
        batch_size = max(_BATCH_SIZE, limits.sequences + 1)
        output = llama_cpp.llama_model_n_layer(weights)
        limits = limits._replace(batch_size=batch_size, hidden=(output,))
        with ExitStack() as stack:
            params = {"ctx_type": llama_cpp.LLAMA_CONTEXT_TYPE_MTP}
            if eagle:
                # It may borrow the model's embeddings and output matrix, which it finds through
                # a context. Those that serve requests are replaced when they grow.
                lender = Context(target, Limits(1, 1, 1, 1, batch_size=1), 1)
                stack.callback(lender.close)
                params = {"ctx_other": lender.pointer}
            self._context = Context(weights, limits, threads, None, first_cells, flash, params)
            stack.callback(self._context.close)
            self._resources = stack.pop_all()
        self.batch_size = self._context.batch_size

    def observe(self, chunks: list[Chunk], states: Floats) -> None:
        """Take the model's states for a step's tokens."""
        for id, held in self._sequences.items():
            if (surplus := len(held.states) - KEPT_STATES) > 0:
                self._restart(id, held.computed + surplus, held.states[surplus:])
        row = 0
        for chunk in chunks:
            held = self._sequences[chunk.sequence]
            if held.computed + len(held.states) != chunk.start:
                self._restart(chunk.sequence, chunk.start, [])
            held.states += [state.copy() for state in states[row : row + len(chunk.tokens)]]
            row += len(chunk.tokens)

    def fork(self, source: int, target: int, length: int) -> None:
        """The last cell may then be another token's, which costs only a little acceptance."""
        held = self._sequences[source]
        computed = min(held.computed, length)
        if target != source:
            self._context.truncate(target, 0)
            self._context.share(source, target, computed + 1)
        self._context.truncate(target, computed + 1 if length else 0)
        self._sequences[target] = _Sequence(computed, held.states[: length - computed])

    def backlog(self, sequence: int, request: EngineRequest) -> int:
        return len(self._sequences[sequence].states)

    def catch_up(self, sequence: int, request: EngineRequest, count: int) -> None:
        for done in range(0, count, self.batch_size):
            size = min(self.batch_size, count - done)
            self._evaluate([self._next_cells(sequence, request, size, outputs=0)])

    def predict(self, rows: Sequence[DraftRow]) -> Floats:
        inputs = []
        for sequence, request, drafted in rows:
            held = self._sequences[sequence]
            if drafted:
                assert held.output is not None
                chunk = Chunk(sequence, held.computed + len(drafted), drafted[-1:], 1)
                inputs.append((chunk, held.output[None]))
            else:
                count = len(held.states)
                # EAGLE-3 gives logits for a batch's first rows, whichever are asked for.
                wanted = count if self._eagle else 1
                inputs.append(self._next_cells(sequence, request, count, wanted))
        self._evaluate(inputs)
        ends = np.cumsum([(len(chunk.tokens), chunk.outputs) for chunk, _ in inputs], axis=0)
        tokens, outputs = ends[-1].tolist()
        for row, output in zip(
            rows, self._context.hidden_states(tokens)[ends[:, 0] - 1], strict=True
        ):
            self._sequences[row.sequence].output = output
        logits: Floats = self._context.logits(outputs)[ends[:, 1] - 1]
        return logits

    def release(self, sequence: int, keep: bool = True) -> None:
        if not keep:
            self.fork(sequence, sequence, 0)

    def set_threads(self, threads: int) -> None:
        self._context.set_threads(threads)

    def close(self) -> None:
        self._resources.close()

    def _restart(self, sequence: int, start: int, states: list[Floats]) -> None:
        self._context.truncate(sequence, 0)
        held = self._sequences[sequence]
        held.computed, held.states = start, states

    def _next_cells(
        self, sequence: int, request: EngineRequest, count: int, outputs: int
    ) -> tuple[Chunk, Floats]:
        held = self._sequences[sequence]
        start, states = held.computed + 1, np.stack(held.states[:count])
        self._context.truncate(sequence, start)  # the last draft's cells
        held.computed += count
        del held.states[:count]
        chunk = Chunk(sequence, start, request.tokens[start : start + count], outputs)
        return chunk, self._fused(states) if self._eagle else states

    def _evaluate(self, inputs: list[tuple[Chunk, Floats]]) -> None:
        context, chunks = self._context, [chunk for chunk, _ in inputs]
        attach = partial(self._attach, np.concatenate([states for _, states in inputs]))
        while not context.evaluate(chunks, attach):
            if not context.grow():
                for id, held in self._sequences.items():
                    self._restart(id, held.computed, held.states)
                raise CacheFull

    def _attach(self, states: Floats, batch: int) -> None:
        attach = llama_cpp.llama_batch_ext_set_embd_state
        if self._eagle:
            attach = llama_cpp.llama_batch_ext_set_embd_token
        if not all(attach(batch, row, _embedding(state)) for row, state in enumerate(states)):
            raise RuntimeError(f"the head takes no such states: {native.last_failure()}")

    def _fused(self, states: Floats) -> Floats:
        """EAGLE-3's encoder makes one state of three layers' states."""
        pointer, place = self._context.pointer, ctypes.c_int32()
        batch = llama_cpp.llama_batch_ext_init(pointer)
        # The encoder ignores positions, but they are checked against the sequence's.
        first = llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(pointer), 0) + 1
        for place.value, state in enumerate(states, first):
            row = llama_cpp.llama_batch_ext_add_embd(batch, 0, _embedding(state))
            native.batch_set_position(batch, row, place)
            native.batch_set_output(batch, row, True)
        status = native.process(pointer, llama_cpp.LLAMA_PROCESS_TYPE_ENCODE, batch)
        llama_cpp.llama_batch_ext_free(batch)
        if status:
            raise RuntimeError(f"the head's encoder failed: {native.last_failure()}")
        return self._context.hidden_states(len(states))


def _embedding(state: Floats) -> llama_cpp.llama_embd:
    return llama_cpp.llama_embd(state.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(state))
