"""The llama.cpp engine: fitting a model to the machine, and executing plans on it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import (
    CacheFull,
    Capabilities,
    Draft,
    Engine,
    EngineRequest,
    EngineSettings,
    Sample,
    StepPlan,
    Tensors,
    Vision,
    check_tokens,
)
from runner.engines.llamacpp import device, group, native
from runner.engines.llamacpp.context import FIRST_CELLS, MAX_DRAFT_TOKENS, Context, State
from runner.engines.llamacpp.draft import DraftFile, inspect_draft
from runner.engines.llamacpp.export import Heads, proven_exporter
from runner.engines.llamacpp.footprint import Footprint
from runner.engines.llamacpp.head import Head
from runner.engines.llamacpp.limits import Limits, plan_memory, uploads_experts
from runner.engines.llamacpp.model import POOLING, measure, metadata, read_weights
from runner.engines.llamacpp.offload import MemoryBudget, Placement, memory_use
from runner.engines.llamacpp.pooling import Pooler
from runner.engines.llamacpp.pools import Pool, Pools
from runner.engines.llamacpp.tokenizer import LlamaTokenizer
from runner.engines.machine import host_memory, usable_cores
from runner.engines.sampling import Sampler
from runner.engines.tokenizer import Tokenizer
from runner.errors import InvalidRequest, RunnerError

if TYPE_CHECKING:
    from runner.engines.llamacpp.vision import LlamaVision

log = logging.getLogger(__name__)

Progress = Callable[[float], None]

# If an allocation fails, plan again for these shares of the memory.
_MEMORY_SHARES = (1.0, 0.85, 0.7, 0.5, 0.25)
# The CPU's fast attention kernel needs 64 tokens. From 32, a GPU uploads the host's weights.
_CPU_TILE, _GPU_TILE = 64, 32
_CPU_CHUNK = 256  # the CPU unpacks K-quants once for so many tokens
_CPU_OVERHEAD, _GPU_OVERHEAD, _UPLOAD_OVERHEAD = 4, 128, 4096
_ENCODER_BUFFERS = 256 << 20


def load(path: Path, settings: EngineSettings, progress: Progress | None = None) -> Engine:
    native.start()
    model = measure(path, settings.pooling is not None)
    if (settings.context or 0) > model.trained_context > 0 and not model.embedding:
        log.warning(
            "%s was trained on %d tokens, and may write nonsense past them: lower --context",
            *(path.name, model.trained_context),
        )
    draft = None
    if settings.draft and settings.speculate:
        draft = inspect_draft(settings.draft, path, model)
    remote, local = group.connect(settings.shards), device.gpus()
    memory = device.memory_budget(local, remote, settings.memory_bytes)
    if settings.projector:
        memory = memory.less(settings.projector.stat().st_size + _ENCODER_BUFFERS)
    failures: dict[tuple[Limits, Placement], str] = {}
    for share in _MEMORY_SHARES:
        limits, placement = (draft.plan_memory if draft else plan_memory)(
            settings, model, memory.shrunk(share)
        )
        if (plan := (limits._replace(checkpoint_bytes=0), placement)) in failures:
            continue
        try:
            processors = remote + local
            return LlamaEngine(
                path, settings, model, memory, limits, placement, processors, progress, draft
            )
        except native.LoadError as error:
            failures[plan] = str(error)
            log.info("%s did not fit (%s); trying with less memory", path.name, error)
    files = f"{path} and its draft" if draft else path
    raise RunnerError(
        f"llama.cpp cannot load {files} ({next(iter(failures.values()))}): free some memory, lower "
        "--context or --gpu-layers, or choose a smaller model"
    )


def is_mapped(model: Footprint, memory: MemoryBudget, placement: Placement, free: int) -> bool:
    """A mapped file can be paged out, but it can be neither pinned nor in huge pages."""
    if memory.remote:
        return False  # mapping would read the shards' layers into this process too
    if uploads_experts(model, memory, placement):
        pinned = model.input + sum(layer.experts for layer in model.layers[: placement.cpu_moe])
        return pinned > free * 0.8
    return bool(memory.local) or 2 * (model.input + model.weights) > free


class LlamaEngine:
    lexing: Literal["tokens", "text"] = "text"

    def __init__(
        self,
        path: Path,
        settings: EngineSettings,
        model: Footprint,
        memory: MemoryBudget,
        limits: Limits,
        placement: Placement,
        processors: list[device.Processor],
        progress: Progress | None = None,
        draft: DraftFile | None = None,
    ) -> None:
        self.slots, self.context = limits.slots, limits.context
        self.device = device.summary(processors, placement, len(model.layers))
        self._threads = settings.threads or usable_cores()
        self._logits = np.zeros((0, 0), np.float32)
        handles = [processor.handle for processor in processors]
        mapped = is_mapped(model, memory, placement, host_memory()[1])
        pooling = POOLING.get(settings.pooling or "", llama_cpp.LLAMA_POOLING_TYPE_UNSPECIFIED)
        grows = model.resizable and not (processors or model.embedding)
        cache_bytes = model.cache_bytes(
            limits.cells + limits.second_cells, limits.sequences * (1 + limits.rollback)
        )
        self._memory_use = [memory_use(model, cache_bytes, placement, memory)]
        self.draft_model: Engine | None = None
        self._head: Head | None = None
        with ExitStack() as stack:
            own_mtp = draft is not None and draft.path is None
            self._model = read_weights(path, handles, placement, mapped, progress, own_mtp)
            stack.callback(llama_cpp.llama_model_free, self._model)
            self._context = context = Context(
                self._model,
                limits,
                self._threads,
                pooling if model.embedding else None,
                FIRST_CELLS if grows else None,
                settings.flash_attention,
            )
            stack.callback(context.close)
            self._pooler = Pooler(path, self._model, context) if model.embedding else None
            main = self._pool(context, model, limits)
            self._exporter = main.exporter if main.exports else None
            second_cells = limits.second_cells if main.exports else 0
            self._pools = Pools(main, partial(self._second_pool, model, limits))
            stack.callback(self._pools.close)
            stack.enter_context(group.watched(settings.shards))
            self.tokenizer: Tokenizer = LlamaTokenizer(self._model)
            self._vision = self._load_vision(settings.projector, memory)
            if self._vision:
                stack.callback(self._vision.close)
            if self._vision and settings.projector:
                size = settings.projector.stat().st_size
                self._memory_use.append((size, size * bool(memory.local)))
            self.vision: Vision | None = self._vision
            if draft:
                gpu = processors[len(memory.remote) :][: draft.on_gpu(settings, memory)]
                self._load_draft(stack, draft, settings, draft.limits(model, limits), memory, gpu)
            self.draft_head: Draft | None = self._head
            self._resources = stack.pop_all()

        uploads = uploads_experts(model, memory, placement)
        # A draft stays under the size at which experts are uploaded.
        drafts = min(
            _GPU_TILE - 2 if uploads else MAX_DRAFT_TOKENS, context.batch_size - self.slots
        )
        overhead = _GPU_OVERHEAD if memory.local else _CPU_OVERHEAD
        token_bytes = max(1, model.per_token)
        drafts_checkpoints = self.draft_model and self.draft_model.capabilities.checkpoint_bytes
        self.capabilities = Capabilities(
            vocabulary=context.vocabulary,
            sequences=main.sequences,
            cache_bytes=max(limits.cells, context.cells) * token_bytes,
            token_bytes=token_bytes,
            checkpoint_bytes=limits.checkpoint_bytes - (drafts_checkpoints or 0),
            shares_cells=True,
            trims_anywhere=context.trims_anywhere,
            recurrent=context.recurrent,
            rollback=context.rollback,
            exports=main.exports,
            memory_bytes=sum(total for total, _ in self._memory_use),
            gpu_bytes=sum(on_gpu for _, on_gpu in self._memory_use),
            takes_padding=main.exports and not processors,
            second_pool_tokens=second_cells,
            batch_size=context.batch_size,
            max_draft_tokens=drafts if settings.speculate else 0,
            tile=_GPU_TILE if memory.local else _CPU_TILE,
            efficient_chunk=0 if memory.local else _CPU_CHUNK,
            prefill_overhead=_UPLOAD_OVERHEAD if uploads else overhead,
            weight_bytes=model.weights,
        )

    def _pool(self, context: Context, model: Footprint, limits: Limits) -> Pool:
        """Its exporter keeps the last sequence for itself."""
        length, exporter = context.warm_up(), None
        if not model.embedding and limits.sequences > limits.slots:
            heads = Heads.of(
                metadata(self._model, "general.architecture"),
                llama_cpp.llama_model_n_head_kv(self._model),
                None if model.resizable else context.cells,
            )
            exporter = proven_exporter(context, length, limits.sequences - 1, heads)
        context.truncate(0, 0)
        return Pool(context, exporter, limits.sequences - (exporter is not None))

    def _second_pool(self, model: Footprint, limits: Limits, cells: int) -> Pool:
        """It only decodes, so its batches are small. Raises LoadError."""
        if not self._context.trims_anywhere:  # each sequence's window or state takes memory
            limits = limits._replace(slots=1, sequences=2)
        batch_size = min(limits.batch_size, limits.sequences + MAX_DRAFT_TOKENS)
        limits = limits._replace(cells=limits.second_cells, batch_size=batch_size)
        context = Context(self._model, limits, self._context.threads, None, cells, flash=False)
        with ExitStack() as stack:
            stack.callback(context.close)
            if not (pool := self._pool(context, model, limits)).exports:
                raise native.LoadError("its sequences cannot be moved")
            stack.pop_all()
        return pool

    def _load_draft(
        self,
        stack: ExitStack,
        draft: DraftFile,
        settings: EngineSettings,
        limits: Limits,
        memory: MemoryBudget,
        gpu: list[device.Processor],
    ) -> None:
        """Raises LoadError."""
        memory = MemoryBudget(memory.host, memory.local[: len(gpu)])
        placement = Placement((len(draft.size.layers) + 1,) * len(gpu))
        cache_bytes = draft.size.cache_bytes(limits.cells, limits.sequences)
        self._memory_use.append(memory_use(draft.size, cache_bytes, placement, memory))
        if draft.path and draft.kind == "model":
            own = EngineSettings(threads=self._threads, flash_attention=settings.flash_attention)
            self.draft_model = LlamaEngine(
                draft.path, own, draft.size, memory, limits, placement, gpu
            )
            stack.callback(self.draft_model.close)
            return
        weights = self._model
        if draft.path:
            handles = [processor.handle for processor in gpu]
            weights = read_weights(draft.path, handles, placement, bool(gpu), mtp=True)
            stack.callback(llama_cpp.llama_model_free, weights)
        options = self._threads, None if gpu else FIRST_CELLS, settings.flash_attention
        self._head = Head(weights, self._model, draft.kind == "eagle3", limits, *options)
        stack.callback(self._head.close)

    def _load_vision(self, projector: Path | None, memory: MemoryBudget) -> "LlamaVision | None":
        """A model whose projector cannot be used still serves text."""
        if not projector:
            return None
        try:
            from runner.engines.llamacpp.vision import LlamaVision

            sizes = self._context.batch_size, self._threads, bool(memory.local)
            return LlamaVision(projector, self._model, self.tokenizer.markers, *sizes)
        except FileNotFoundError:
            cure = "this build of llama.cpp lacks libmtmd, so run `make setup`"
        except native.LoadError as error:
            cure = f"llama.cpp cannot load {projector} ({error}), so get this model's own mmproj"
        log.warning("images are off: %s", cure)
        return None

    def execute(self, plan: StepPlan) -> Mapping[int, Exception]:
        if self._pooler:
            error = InvalidRequest("this model only makes embeddings: name a chat model", "model")
            return {chunk.sequence: error for chunk in plan.chunks}
        if (first := plan.chunks[0]).media and self._vision:
            try:
                encode = partial(self._vision.evaluate, self._context, first, first.media)
                self._pools.append(first.sequence, len(first.tokens), encode)
            except (RuntimeError, InvalidRequest) as error:
                return {first.sequence: error}
            return {}
        context = self._pools.evaluate(plan.chunks, plan.flash_attention, plan.padding)
        self._logits = context.logits(sum([chunk.outputs for chunk in plan.chunks]))
        if self._head:
            rows = sum([len(chunk.tokens) for chunk in plan.chunks])
            self._head.observe(plan.chunks, context.hidden_states(rows))
        return {}

    def logits(self) -> NDArray[np.float32]:
        return self._logits

    def sampler(self, request: EngineRequest) -> Sampler:
        return Sampler(request)

    def sample(self, rows: Sequence[tuple[int, Sampler]]) -> list[Sample | Exception]:
        samples: list[Sample | Exception] = []
        for row, sampler in rows:
            try:
                samples.append(sampler.sample(self._logits[row]))
            except Exception as error:
                samples.append(error)
        return samples

    def min_length(self, sequence: int, length: int) -> int:
        return self._pools.min_length(sequence, length)

    def checkpoint(self, sequence: int) -> State:
        return self._pools.checkpoint(sequence)

    def fork(self, source: int, target: int, length: int, checkpoint: State | None = None) -> bool:
        forked = self._pools.fork(source, target, length, checkpoint)
        if self._head:
            self._head.fork(source, target, length if forked else 0)
        return forked

    def free(self, sequence: int) -> None:
        self._pools.free(sequence)
        if self._head:
            self._head.release(sequence, keep=False)

    def export_tokens(self, sequence: int, start: int, end: int) -> Tensors:
        return self._pools.export_tokens(sequence, start, end)

    def export_checkpoint(self, checkpoint: State, length: int) -> Tensors:
        assert self._exporter
        return self._exporter.export_checkpoint(checkpoint, length)

    def import_tokens(self, sequence: int, start: int, end: int, tensors: Tensors) -> None:
        assert self._exporter
        load = partial(self._exporter.import_tokens, sequence, start, end, tensors)
        self._pools.append(sequence, end - start, load)

    def import_checkpoint(self, sequence: int, length: int, tensors: Tensors) -> None:
        assert self._exporter
        self._pools.to_main(sequence)
        if not self._exporter.import_checkpoint(sequence, length, tensors):
            raise CacheFull  # the windows' own pool never grows

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        if not self._pooler:
            raise InvalidRequest("this model makes no embeddings: name an embedding model", "model")
        check_tokens(self, tokens, "input")
        return self._pooler.pool(list(tokens))

    def set_threads(self, threads: int) -> None:
        for part in (self._pools, self.draft_model, self._head):
            if part:
                part.set_threads(min(threads, self._threads))

    def close(self) -> None:
        self._resources.close()
