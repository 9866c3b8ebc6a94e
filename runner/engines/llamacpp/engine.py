"""The llama.cpp engine: fitting a model to the machine, and the two kinds of model it serves."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import Engine, EngineSettings, Job, StepReport
from runner.engines.llamacpp import device, group, native
from runner.engines.llamacpp.context import Context, Run
from runner.engines.llamacpp.costs import StepCosts, time_steps
from runner.engines.llamacpp.decoder import Decoder
from runner.engines.llamacpp.footprint import Footprint
from runner.engines.llamacpp.limits import Limits, choose_limits
from runner.engines.llamacpp.model import measure, read_weights
from runner.engines.llamacpp.offload import Placement, place
from runner.engines.llamacpp.tokenizer import LlamaTokenizer
from runner.engines.machine import host_memory, usable_cores
from runner.engines.tokenizer import Tokenizer
from runner.errors import InvalidRequest, RunnerError

log = logging.getLogger(__name__)

# If an allocation fails, plan again for these shares of the memory that seemed free.
_ROOM_SHARES = (1.0, 0.85, 0.7, 0.5, 0.25)
_UNTIMED = {1: 1.0, 2: 1.25}  # only guesses go by these costs


def load(path: Path, settings: EngineSettings) -> Engine:
    native.start()
    model = measure(path)
    if (settings.context or 0) > model.trained_context > 0 and not model.embedding:
        log.warning(
            "%s was trained on %d tokens, and may write nonsense past them: lower --context",
            *(path.name, model.trained_context),
        )
    remote, local = group.connect(settings.shards), device.gpus()
    room = device.room(local, remote)
    failures: dict[tuple[Limits, Placement], str] = {}
    for share in _ROOM_SHARES:
        limits = choose_limits(settings, model, room.shrunk(share))
        cache_bytes = model.cache_bytes(limits.cells, limits.sequences)
        placement = place(settings, model, cache_bytes, room.shrunk(share))
        if (plan := (limits._replace(checkpoint_bytes=0), placement)) in failures:
            continue
        try:
            return LlamaEngine(path, settings, model, limits, placement, remote + local)
        except native.LoadError as error:
            failures[plan] = str(error)
            log.info("%s did not fit (%s); trying with less memory", path.name, error)
    raise RunnerError(
        f"llama.cpp cannot load {path} ({next(iter(failures.values()))}): free some memory, lower "
        "--context or --gpu-layers, or choose a smaller model"
    )


class LlamaEngine:
    lexing: Literal["tokens", "text"] = "text"

    def __init__(
        self,
        path: Path,
        settings: EngineSettings,
        model: Footprint,
        limits: Limits,
        placement: Placement,
        processors: list[device.Processor],
    ) -> None:
        self.slots, self.context = limits.slots, limits.context
        self.device = device.summary(processors, placement, len(model.layers))
        self._embedding = model.embedding
        threads = settings.threads or usable_cores()
        handles = [processor.handle for processor in processors]
        with ExitStack() as stack:
            roomy = 2 * (model.input + model.weights) <= host_memory()[1]
            self._model = read_weights(path, handles, placement, bool(settings.shards), roomy)
            stack.callback(llama_cpp.llama_model_free, self._model)
            self._context = Context(
                self._model, limits.cells, limits.sequences, threads, model.embedding
            )
            stack.callback(self._context.close)
            self._context.warm_up(on_host=not processors)
            stack.enter_context(group.watched(settings.shards))
            self.tokenizer: Tokenizer = LlamaTokenizer(self._model)
            self._resources = stack.pop_all()

        speculates = settings.speculate and not model.embedding
        costs = StepCosts(time_steps(self._context.seconds_for) if speculates else _UNTIMED)
        self._decoder = Decoder(self._context, limits.checkpoint_bytes, costs, settings.speculate)

    @property
    def prefill_backlog(self) -> int:
        return self._decoder.prefill_backlog

    def add(self, job: Job) -> None:
        if self._embedding:
            job.fail(InvalidRequest("this model only makes embeddings: name a chat model", "model"))
            return
        try:
            self._check(job.tokens, "prompt")
        except InvalidRequest as error:
            job.fail(error)
        else:
            self._decoder.add(job)

    def step(self) -> StepReport:
        return self._decoder.step()

    def drop(self, job: Job) -> None:
        self._decoder.drop(job)

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        if not self._embedding:
            raise InvalidRequest("this model makes no embeddings: name an embedding model", "model")
        self._check(tokens, "input")
        self._context.evaluate([Run(0, 0, tokens, len(tokens))])
        pooled = llama_cpp.llama_get_embeddings_seq(self._context.pointer, 0)
        vector = np.array(pooled[: llama_cpp.llama_model_n_embd_out(self._model)], np.float32)
        self._context.truncate(0, 0)
        return vector / np.float32(np.linalg.norm(vector) or 1)

    def close(self) -> None:
        self._resources.close()

    def _check(self, tokens: Sequence[int], field: str) -> None:
        """llama.cpp would refuse the whole batch for one of these, or abort."""
        last = self._context.vocabulary - 1
        if not 0 < len(tokens) <= self.context or min(tokens) < 0 or max(tokens) > last:
            raise InvalidRequest(
                f"`{field}` must be 1 to {self.context} tokens, with ids from 0 to {last}", field
            )
