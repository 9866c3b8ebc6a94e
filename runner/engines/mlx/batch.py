"""Decoding many sequences at once, on mlx-lm's BatchGenerator."""

import sys

import mlx.core as mx

from runner.engines.mlx.draws import Ask, draw
from runner.engines.mlx.library import BatchGenerator
from runner.engines.mlx.model import Model
from runner.engines.mlx.row import Row
from runner.engines.mlx.sequence import Draw, Sequence
from runner.engines.mlx.state import Layer, State, arrays_of

# Counters that a layer never reads stay uncomputed, and pile up until Metal runs out of buffers.
_FLUSH_EVERY = 64  # passes


class Batch:
    def __init__(self, model: Model, slots: int) -> None:
        self._model = model
        self._rows: dict[Sequence, Row] = {}  # in the generator's order
        self._passing: list[Row] = []  # the rows whose pass the generator is about to ask for
        self._inputs = mx.array([], mx.int32)  # for the pass after that
        self._passes = 0
        # Until it is closed, the generator also keeps Metal's memory wired.
        self._generator = BatchGenerator(
            self._pass,
            sampler=lambda _: self._inputs,
            max_tokens=sys.maxsize,
            completion_batch_size=slots + 1,  # when it is full, it does not look for newcomers
            prefill_batch_size=slots,
            stream=mx.default_stream(mx.default_device()),  # one queue, shared with prefill
        )

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._rows

    def step(self, joining: list[Sequence]) -> None:
        """Decode a token for each row. Newcomers must have something in their caches."""
        if joining:
            self._advance(joining)  # the generator takes them in after the others' pass
        if self._rows:
            self._advance([])

    def view(self, sequence: Sequence) -> State:
        """A row's state, for another sequence to branch from."""
        uid, state = self._rows[sequence].uid, sequence.state
        layers, _ = self._generator.extract_cache([uid])[uid]
        return State(layers, state.length, state.checkpoints)

    def release(self, sequences: list[Sequence], settle: bool = True) -> None:
        """Take rows out, each with its own cache. Settling may give a job one more token."""
        for sequence in sequences:
            if settle:
                self._rows[sequence].settle()
            sequence.state = self.view(sequence)
            sequence.state.detach()
        self._generator.remove([self._rows.pop(sequence).uid for sequence in sequences])

    def close(self) -> None:
        self._generator.remove([row.uid for row in self._rows.values()])
        self._generator.close()
        self._rows.clear()
        del self._generator  # it refers back to this, which would keep the weights alive

    def _advance(self, joining: list[Sequence]) -> None:
        rows = self._passing = list(self._rows.values())
        for sequence in joining:
            state = sequence.state
            [uid] = self._generator.insert(
                [[sequence.job.tokens[state.length]]], caches=[state.layers]
            )
            self._rows[sequence] = Row(sequence, uid)
            state.layers = self._model.new_state().layers  # the batch has the contents now
        self._generator.next()
        for row in rows:
            row.deliver()
        if leaving := [row.sequence for row in rows if row.overruled or row.sequence.ended]:
            self.release(leaving)

    def _pass(self, inputs: mx.array, cache: list[Layer]) -> mx.array:
        """What the generator takes for the model. It samples too, and returns dummy logits.

        The generator would normalise real ones, which costs time and loses the signs that the
        repetition penalty needs. It also gives newcomers a pass of their own. That one is skipped:
        they get their input back, and it goes into the next pass with everyone else's.
        """
        rows, self._passing = self._passing, []
        self._inputs = inputs[:, 0]
        if rows:
            self._sample(rows, self._model(inputs, cache)[:, -1])
            self._passes += 1
            if self._passes % _FLUSH_EVERY == 0:
                mx.async_eval(arrays_of(cache))
        return mx.zeros((len(inputs), 1, 1))

    def _sample(self, rows: list[Row], logits: mx.array) -> None:
        asks = [row.ask(logits, self._inputs, index) for index, row in enumerate(rows)]
        tokens = draw(logits, asks)
        for index, row in enumerate(rows):
            if isinstance(asks[index], Ask):
                row.ahead = Draw(tokens, logits, index)
        self._inputs = mx.maximum(tokens, 0)  # MLX does not check ids
