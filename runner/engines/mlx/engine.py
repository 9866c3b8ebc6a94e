"""The MLX engine."""

import collections.abc
from pathlib import Path
from typing import Literal

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import Engine, EngineSettings, Job, StepReport
from runner.engines.mlx.admission import Admission
from runner.engines.mlx.batch import Batch
from runner.engines.mlx.device import probe, use_threads
from runner.engines.mlx.limits import choose_limits
from runner.engines.mlx.model import Model
from runner.engines.mlx.prefill import Prefill
from runner.engines.mlx.sequence import Sequence
from runner.engines.mlx.solo import Solo
from runner.engines.mlx.tokenizer import MlxTokenizer
from runner.engines.tokenizer import Tokenizer
from runner.errors import InvalidRequest, RunnerError

_MIN_SPARE_BYTES = 256 << 20


def load(path: Path, settings: EngineSettings) -> Engine:
    if settings.shards:
        raise RunnerError("MLX cannot split a model across machines: use --engine llamacpp")
    use_threads(settings.threads)
    return MlxEngine(Model(path), MlxTokenizer(path), settings)


class MlxEngine:
    lexing: Literal["tokens", "text"] = "tokens"

    def __init__(self, model: Model, tokenizer: Tokenizer, settings: EngineSettings) -> None:
        device = probe()
        limits = choose_limits(settings, model.footprint, model.trained_context, device.memory_free)
        self.tokenizer, self.device = tokenizer, device.name
        self.slots, self.context = limits.slots, limits.context
        # MLX keeps freed buffers for reuse, by default until memory is full.
        mx.set_cache_limit(max(limits.cache_bytes // 4, _MIN_SPARE_BYTES))
        self._model = model
        self._batch = Batch(model, limits.slots)
        self._admission = Admission(model, self._batch, limits.cache_bytes)
        self._prefill = Prefill(model)
        self._solo = Solo(model, settings.speculate)
        self._steps = 0

    @property
    def prefill_backlog(self) -> int:
        sequences = self._admission.waiting + self._admission.active
        return sum(sequence.backlog for sequence in sequences if sequence.needs_prefill)

    def add(self, job: Job) -> None:
        try:
            self._admission.waiting.append(Sequence(job, self._model))
        except Exception as error:
            job.fail(error)

    def step(self) -> StepReport:
        self._steps += 1
        admission = self._admission
        sequences = admission.waiting + admission.active
        for sequence in sequences:
            sequence.served = False
        admission.make_room()
        prefilled = self._read_prompts()
        self._decode()
        admission.retire_ended()
        return StepReport(prefilled, sum(sequence.served for sequence in sequences))

    def drop(self, job: Job) -> None:
        admission = self._admission
        admission.waiting = [s for s in admission.waiting if s.job is not job]
        for sequence in [s for s in admission.active if s.job is job]:
            if sequence in self._batch:
                self._batch.release([sequence], settle=False)
            admission.retire(sequence)

    def embed(self, tokens: collections.abc.Sequence[int]) -> NDArray[np.float32]:
        raise InvalidRequest("this model generates text and gives no embeddings", "model")

    def close(self) -> None:
        self._batch.close()
        del self._admission, self._batch, self._prefill, self._solo, self._model
        mx.clear_cache()

    def _read_prompts(self) -> int:
        admission, spent = self._admission, 0
        streams = sum(sequence.decoding for sequence in admission.active)
        prompts = len(admission.waiting) + len(admission.active) - streams
        budget = self._prefill.budget(prompts, streaming=streams > 0)
        while True:
            admission.admit()
            reading = [s for s in admission.active if s.needs_prefill and s not in self._batch]
            if not reading or spent >= budget:
                return spent
            # Taking turns, a short prompt need not wait for a long one, nor starve it.
            sequence = reading[0] if self._steps % 2 else min(reading, key=lambda s: s.backlog)
            if spent and len(reading) < len(admission.active):
                # Replies are waiting, and only a prompt that can join them is worth another pass.
                sequence = min(reading, key=lambda s: s.backlog)
                if sequence.backlog > budget - spent:
                    return spent
            spent += self._prefill.advance(sequence, reading, budget - spent)
            admission.retire_ended()

    def _decode(self) -> None:
        active, batch = self._admission.active, self._batch
        alone = len(active) == 1
        if alone and active[0] in batch and self._solo.wants(active[0]):
            batch.release(active)
        joining = []
        for sequence in active:
            if sequence in batch or sequence.needs_prefill or sequence.ended:
                continue
            # A first token should not wait for the copy into the batch.
            solo = alone and (not sequence.decoding or self._solo.wants(sequence))
            if solo or not sequence.state.length:
                self._solo.step(sequence)
            else:
                joining.append(sequence)
        batch.step(joining)
