"""The llama.cpp engine."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import Engine, EngineSettings, Job, StepReport
from runner.engines.llamacpp import native
from runner.engines.llamacpp.context import Context
from runner.engines.llamacpp.decoder import Decoder
from runner.engines.llamacpp.tokenizer import LlamaTokenizer
from runner.engines.machine import usable_cores
from runner.engines.tokenizer import Tokenizer
from runner.errors import RunnerError


def load(path: Path, settings: EngineSettings) -> Engine:
    return LlamaEngine(path, settings)


class LlamaEngine:
    lexing: Literal["tokens", "text"] = "text"

    def __init__(self, path: Path, settings: EngineSettings) -> None:
        native.start()
        params = llama_cpp.llama_model_default_params()
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not self._model:
            raise RunnerError(f"cannot load {path}: {native.last_failure()}")
        self.tokenizer: Tokenizer = LlamaTokenizer(self._model)
        self.device = "CPU"
        self.slots = settings.slots or 16
        self.context: int = settings.context or llama_cpp.llama_model_n_ctx_train(self._model)
        threads = settings.threads or usable_cores()
        self._context = Context(self._model, 2 * self.context, self.slots + 8, threads)
        self._decoder = Decoder(self._context, 1 << 30, 2.0 if settings.speculate else None)

    @property
    def prefill_backlog(self) -> int:
        return self._decoder.prefill_backlog

    def add(self, job: Job) -> None:
        self._decoder.add(job)

    def step(self) -> StepReport:
        return self._decoder.step()

    def drop(self, job: Job) -> None:
        self._decoder.drop(job)

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        raise NotImplementedError

    def close(self) -> None:
        self._context.close()
        llama_cpp.llama_model_free(self._model)
