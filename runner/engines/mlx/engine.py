"""The MLX engine: executing plans on mlx-lm's models and caches."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal
from weakref import WeakSet

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.engines.interface import (
    CacheFull,
    Capabilities,
    Chunk,
    Draft,
    Engine,
    EngineRequest,
    EngineSettings,
    LayoutError,
    Sample,
    StepPlan,
    Tensors,
    Vision,
)
from runner.engines.mlx.attention import shifted
from runner.engines.mlx.device import on_cpu, probe, set_wired_limit, use_threads
from runner.engines.mlx.draft import DraftFolder, inspect_draft
from runner.engines.mlx.export import Exporter
from runner.engines.mlx.kv_cache import SequenceCaches
from runner.engines.mlx.limits import choose_limits, spare_memory
from runner.engines.mlx.model import MlxModel
from runner.engines.mlx.sampler import NO_TOKEN, Sampler, sample
from runner.engines.mlx.state import LayerCache, Snapshot, arrays_of
from runner.engines.mlx.tokenizer import MlxTokenizer
from runner.engines.mlx.vision import MlxVision, load_vision
from runner.engines.sampling import SamplingError, logprobs
from runner.engines.tokenizer import Tokenizer
from runner.errors import InvalidRequest

log = logging.getLogger(__name__)

_MIN_BUFFER_POOL = 256 << 20
_IDLE_SEQUENCES = 128  # each look-up reads them all, and Metal limits the number of buffers
_BATCH_SIZE, _MAX_DRAFT_TOKENS, _TILE = 2048, 15, 4
_CPU_OVERHEAD, _GPU_OVERHEAD = 12, 32
# Counters that a layer never reads stay uncomputed, and pile up until Metal runs out of buffers.
_FLUSH_EVERY = 64  # tokens


def load(
    path: Path, settings: EngineSettings, progress: Callable[[float], None] | None = None
) -> Engine:
    use_threads(settings.threads)
    set_wired_limit(settings.wired_bytes, settings.memory_bytes)
    draft = inspect_draft(path, settings)
    model, tokenizer = MlxModel(path, progress), MlxTokenizer(path)
    return MlxEngine(model, tokenizer, settings, load_vision(path, model, tokenizer), draft)


class MlxEngine:
    lexing: Literal["tokens", "text"] = "tokens"
    draft_head: Draft | None = None

    def __init__(
        self,
        model: MlxModel,
        tokenizer: Tokenizer,
        settings: EngineSettings,
        vision: MlxVision | None = None,
        draft: DraftFolder | None = None,
    ) -> None:
        device, size, empty = probe(), model.cache_size, model.new_state()
        weight_bytes = model.weight_bytes + (vision.weight_bytes if vision else 0)
        spare = spare_memory(settings, device, weight_bytes)
        self.draft_model: Engine | None = None
        if draft:
            weights, own, settings = draft.load(settings, size, model.trained_context, spare)
            self.draft_model = MlxEngine(weights, draft.tokenizer, own)
        limits = choose_limits(settings, size, model.trained_context, spare)
        memory_bytes = weight_bytes + limits.cache_bytes
        memory_bytes += self.draft_model.capabilities.memory_bytes if self.draft_model else 0
        self.tokenizer, self.device = tokenizer, device.name
        self.slots, self.context = limits.slots, limits.context
        self._caches = SequenceCaches(model.new_state, size)
        self._exporter = _load_exporter(model, self._caches, bool(vision and vision.mrope))
        self.capabilities: Capabilities = Capabilities(
            vocabulary=model.vocabulary,
            sequences=limits.slots + _IDLE_SEQUENCES,
            cache_bytes=limits.cache_bytes,
            token_bytes=size.per_token,
            sequence_bytes=size.at(0),
            trims_anywhere=empty.trims_anywhere,
            recurrent=empty.recurrent,
            exports=self._exporter is not None,
            memory_bytes=memory_bytes,
            gpu_bytes=0 if on_cpu() else memory_bytes,
            batch_size=max(settings.batch_size or _BATCH_SIZE, limits.slots),
            max_draft_tokens=_MAX_DRAFT_TOKENS if settings.speculate else 0,
            pads=True,
            asynchronous=True,
            tile=_TILE,
            prefill_overhead=_CPU_OVERHEAD if on_cpu() else _GPU_OVERHEAD,
            weight_bytes=model.weight_bytes,
        )
        # MLX keeps freed buffers for reuse, by default until memory is full.
        mx.set_cache_limit(max(limits.cache_bytes // 4, _MIN_BUFFER_POOL))
        self.vision: Vision | None = vision
        self._model, self._vision = model, vision
        self._checkpoints: WeakSet[Snapshot] = WeakSet()
        self._logits = self._sampled = mx.zeros(0)

    def execute(self, plan: StepPlan) -> Mapping[int, Exception]:
        chunks = plan.chunks
        sequences = [chunk.sequence for chunk in chunks]
        width = max(len(chunk.tokens) for chunk in chunks)
        self._check_room(sequences, max(chunk.start for chunk in chunks) + width)
        silent = not any(chunk.outputs for chunk in chunks)
        if chunks[0].media or (silent and (width > 1 or not chunks[0].start)):
            return self._prefill(chunks, width)

        layers = self._caches.merged(sequences)
        if plan.lookahead:
            inputs = mx.maximum(self._sampled, 0)[:, None]  # MLX does not check ids
        else:
            inputs = mx.array([chunk.tokens for chunk in chunks])
        logits = self._model(inputs, self._positioned(layers, chunks))
        self._advance(chunks)
        if len(chunks) == 1:
            self._logits = logits[0, width - chunks[0].outputs :]
        else:
            self._logits = _rows(logits[:, 0], [i for i, c in enumerate(chunks) if c.outputs])
        flush = chunks[0].start % _FLUSH_EVERY < width
        mx.async_eval(logits, arrays_of(layers) if flush else [])
        return {}

    def _check_room(self, sequences: list[int], length: int) -> None:
        needed = self._caches.bytes_with(sequences, length)
        needed += len(self._checkpoints) * self._model.cache_size.fixed
        if needed > self.capabilities.cache_bytes:
            raise CacheFull

    def _prefill(self, chunks: list[Chunk], width: int) -> dict[int, Exception]:
        """Logits that are never used cost nothing."""
        lengths = [len(chunk.tokens) for chunk in chunks]
        padding = [width - length for length in lengths]
        try:
            for chunk in chunks:
                self._caches.own(chunk.sequence)  # so that no decoding batch is extended
            layers = self._caches.merged([chunk.sequence for chunk in chunks])
            for layer in layers if any(padding) else ():
                layer.prepare(lengths=lengths, right_padding=padding)
            if span := chunks[0].media:
                assert self._vision
                state = self._caches.own(chunks[0].sequence)
                self._model.read_image(self._vision.encode(span), state)
            else:
                inputs = mx.array([c.tokens + [0] * (width - len(c.tokens)) for c in chunks])
                self._model(inputs, self._positioned(layers, chunks))
            for layer in layers if any(padding) else ():
                layer.finalize()
            self._advance(chunks)
            mx.eval(arrays_of(layers))
            # A NaN spreads to earlier tokens of its pass, which other requests might reuse.
            ruined = [c.sequence for c in chunks if self._caches.own(c.sequence).has_nan()]
        except Exception as error:
            return {chunk.sequence: error for chunk in chunks}
        return dict.fromkeys(ruined, FloatingPointError("the model gave NaN for the prompt"))

    def _positioned(self, layers: list[LayerCache], chunks: list[Chunk]) -> list[LayerCache]:
        shifts = [self._caches.states[chunk.sequence].shift for chunk in chunks]
        return shifted(layers, mx.array(shifts)) if any(shifts) else layers

    def _advance(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            state = self._caches.states[chunk.sequence]
            state.length += len(chunk.tokens)
            state.surplus = len(chunk.tokens) - 1 if len(chunks) == 1 else 0

    def logits(self) -> NDArray[np.float32]:
        return np.asarray(self._logits)

    def sampler(self, request: EngineRequest) -> Sampler:
        return Sampler(request, self._model.vocabulary)

    def sample(self, rows: Sequence[tuple[int, Sampler]]) -> Iterator[Sample | Exception]:
        if not rows:
            return iter(())
        logits, samplers = _rows(self._logits, [row for row, _ in rows]), [s for _, s in rows]
        self._sampled, errors = sample(logits, samplers)
        mx.async_eval(self._sampled, logits)
        return _read_samples(self._sampled, logits, samplers, errors)

    def min_length(self, sequence: int, length: int) -> int:
        if self.capabilities.trims_anywhere or not length:
            return 0
        return (
            length
            if self.capabilities.recurrent
            else length - self._caches.states[sequence].surplus
        )

    def checkpoint(self, sequence: int) -> Snapshot:
        self._checkpoints.add(snapshot := self._caches.own(sequence).checkpoint())
        return snapshot

    def fork(
        self, source: int, target: int, length: int, checkpoint: Snapshot | None = None
    ) -> bool:
        if not length:
            self.free(target)
            return True
        state = self._caches.own(source) if source == target else self._caches.copy(source)
        state.trim(length, checkpoint)
        state.detach()
        self._caches.states[target] = state
        return True

    def free(self, sequence: int) -> None:
        self._caches.free(sequence)

    def export_tokens(self, sequence: int, start: int, end: int) -> Tensors:
        assert self._exporter
        return self._exporter.export_tokens(sequence, start, end)

    def export_checkpoint(self, checkpoint: Snapshot, length: int) -> Tensors:
        assert self._exporter
        return self._exporter.export_checkpoint(checkpoint, length)

    def import_tokens(self, sequence: int, start: int, end: int, tensors: Tensors) -> None:
        assert self._exporter
        self._check_room([sequence], end)
        self._exporter.import_tokens(sequence, start, end, tensors)

    def import_checkpoint(self, sequence: int, length: int, tensors: Tensors) -> None:
        assert self._exporter
        self._check_room([sequence], length)
        self._exporter.import_checkpoint(sequence, length, tensors)

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        raise InvalidRequest("this model generates text and gives no embeddings", "model")

    def set_threads(self, threads: int) -> None:
        use_threads(threads)

    def close(self) -> None:
        del self._caches, self._exporter, self._logits, self._model, self._vision, self.vision
        if self.draft_model:
            self.draft_model.close()
        mx.clear_cache()


def _load_exporter(model: MlxModel, caches: SequenceCaches, mrope: bool) -> Exporter | None:
    example = model.new_state()
    model(mx.array([[0]]), example.layers)  # never computed: only its shapes are read
    try:
        return Exporter(caches, example, mrope)
    except LayoutError as error:
        log.warning("this model's prompts are cached only on the device: %s", error)
        return None


def _rows(array: mx.array, rows: list[int]) -> mx.array:
    return array if len(rows) == len(array) else array[mx.array(rows, mx.int32)]


def _read_samples(
    tokens: mx.array, logits: mx.array, samplers: list[Sampler], errors: dict[int, Exception]
) -> Iterator[Sample | Exception]:
    """Whole arrays are read, since a slice on the device would queue behind the next pass."""
    for row, token in enumerate(np.asarray(tokens).tolist()):
        if token == NO_TOKEN:
            message = "the model's logits are not numbers, or the grammar allows no token here"
            yield errors.get(row) or SamplingError(message)
        else:
            top = samplers[row].request.top_logprobs
            yield token, None if top is None else logprobs(np.asarray(logits)[row], token, top)
