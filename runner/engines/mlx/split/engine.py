"""The head of a split model: one engine to the scheduler, which runs each call on every rank."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.engines import kv_layout
from runner.engines.interface import (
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
from runner.engines.mlx.limits import choose_limits
from runner.engines.mlx.model import MlxModel, check_splittable
from runner.engines.mlx.sampler import Sampler
from runner.engines.mlx.split import messages
from runner.engines.mlx.split.group import Group
from runner.engines.mlx.split.rank import Rank, load_part, make_offer
from runner.engines.mlx.state import CacheSize
from runner.errors import RunnerError

# For all but a pass. Prefixes are saved while no request runs, when nothing else sees a stall.
ANSWER_SECONDS = 30.0
_HEADS = 1  # their axis in `kv_layout`
_HALF_TYPES = {mx.float16: kv_layout.FLOAT16, mx.bfloat16: kv_layout.BFLOAT16}


def load(
    path: Path, settings: EngineSettings, progress: Callable[[float], None] | None = None
) -> Engine:
    if settings.draft and settings.speculate:
        raise RunnerError(
            "a model that MLX splits over machines takes no draft, as each machine's memory is "
            "planned alike: leave out --draft, or split it with --engine llamacpp"
        )
    ranks = len(settings.shards) + 1
    check_splittable(path, ranks)
    group = Group(settings.shards)
    with group.forming():
        group.broadcast(messages.Join(ranks))
        offers = [make_offer(path, group.host), *group.gather(messages.Offer)]
        for endpoint, offer in zip(group.endpoints, offers[1:], strict=True):
            _check_offer(endpoint, offer, offers[0])
        rings = [messages.Ring(rank, [o.address for o in offers]) for rank in range(ranks)]
        group.send(rings[1:])
        model, loaded = load_part(path, rings[0], settings, progress)
        limits = _shared_limits(settings, model, [loaded, *group.gather(messages.Loaded)])
        group.broadcast(limits)
        engine = SplitEngine(model, Rank(path, model, limits, settings), group)
        group.gather(messages.Done)
    return engine


def _check_offer(endpoint: str, theirs: messages.Offer, ours: messages.Offer) -> None:
    if theirs.weights != ours.weights:
        raise RunnerError(
            f"the shard at {endpoint} has other weights or another config.json than this machine: "
            "give both the same --model, and if they have it, `runner pull --refresh` it on both"
        )
    if theirs.backend != ours.backend:  # a CPU sums in float32, and a GPU in the weights' type
        raise RunnerError(
            f"the shard at {endpoint} computes on {theirs.backend}, and this machine on "
            f"{ours.backend}: split over machines of one kind, or use --engine llamacpp on both"
        )


def _shared_limits(
    settings: EngineSettings, model: MlxModel, loaded: list[messages.Loaded]
) -> messages.Limits:
    """Each rank holds an equal part of the cache, so the one with the least memory bounds it."""
    ranks, part = len(loaded), model.cache_size
    whole = CacheSize(part.fixed * ranks, part.per_token * ranks)
    spare = min(rank.spare_bytes for rank in loaded) * ranks
    limits = choose_limits(settings, whole, model.trained_context, spare)
    return messages.Limits(limits.slots, limits.context, limits.cache_bytes // ranks)


@dataclass(eq=False)
class SplitCheckpoint:
    """Stands for a checkpoint on each rank."""

    number: int
    nbytes: int


class SplitEngine:
    lexing: Literal["tokens", "text"] = "tokens"
    vision: Vision | None = None
    draft_model: Engine | None = None
    draft_head: Draft | None = None

    def __init__(self, model: MlxModel, rank: Rank, group: Group) -> None:
        self._rank, self._local, self._group = rank, rank.engine, group
        self._ranks = ranks = len(group.endpoints) + 1
        local, part = rank.engine, rank.engine.capabilities
        self.tokenizer, self.slots, self.context = local.tokenizer, local.slots, local.context
        self.device = f"{local.device} and {ranks - 1} shard{'s' * (ranks > 2)}"
        self.capabilities = replace(
            part,
            cache_bytes=part.cache_bytes * ranks,
            token_bytes=part.token_bytes * ranks,
            sequence_bytes=part.sequence_bytes * ranks,
            memory_bytes=part.memory_bytes * ranks,
            gpu_bytes=part.gpu_bytes * ranks,
            asynchronous=False,  # the shards do not sample, so they must be told each token
            # Neither a recurrent state nor latent attention's cache is divided by KV heads.
            exports=part.exports and not (part.recurrent or model.text_config.get("kv_lora_rank")),
        )
        self._dtype = _HALF_TYPES.get(model.dtype, kv_layout.FLOAT32)
        self._numbers = itertools.count()
        self._dropped: deque[int] = deque()

    def execute(self, plan: StepPlan) -> Mapping[int, Exception]:
        chunks = [(c.sequence, c.start, c.tokens, c.outputs) for c in plan.chunks]
        ruined: Mapping[int, Exception] = self._run(messages.Execute(chunks))
        return ruined

    def logits(self) -> NDArray[np.float32]:
        return self._local.logits()

    def sampler(self, request: EngineRequest) -> Sampler:
        return self._local.sampler(request)

    def sample(self, rows: Sequence[tuple[int, Sampler]]) -> Iterator[Sample | Exception]:
        return self._local.sample(rows)

    def min_length(self, sequence: int, length: int) -> int:
        return self._local.min_length(sequence, length)

    def checkpoint(self, sequence: int) -> SplitCheckpoint:
        number = next(self._numbers)
        nbytes = self._run(messages.TakeCheckpoint(sequence, number))
        checkpoint = SplitCheckpoint(number, nbytes * self._ranks)
        # Checkpoints count towards a full cache, so all ranks drop one between the same commands.
        weakref.finalize(checkpoint, self._dropped.append, number)
        return checkpoint

    def fork(
        self, source: int, target: int, length: int, checkpoint: SplitCheckpoint | None = None
    ) -> bool:
        number = checkpoint.number if checkpoint else None
        return bool(self._run(messages.Fork(source, target, length, number)))

    def free(self, sequence: int) -> None:
        self._run(messages.Free(sequence))

    def export_tokens(self, sequence: int, start: int, end: int) -> Tensors:
        return self._gather_heads(messages.ExportTokens(sequence, start, end))

    def export_checkpoint(self, checkpoint: SplitCheckpoint, length: int) -> Tensors:
        return self._gather_heads(messages.ExportCheckpoint(checkpoint.number, length))

    def import_tokens(self, sequence: int, start: int, end: int, tensors: Tensors) -> None:
        parts = self._split_heads(tensors)
        self._run_each([messages.ImportTokens(sequence, start, end, part) for part in parts])

    def import_checkpoint(self, sequence: int, length: int, tensors: Tensors) -> None:
        parts = self._split_heads(tensors)
        self._run_each([messages.ImportCheckpoint(sequence, length, part) for part in parts])

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        return self._local.embed(tokens)

    def set_threads(self, threads: int) -> None:
        self._local.set_threads(threads)

    def close(self) -> None:
        self._group.close()
        self._local.close()

    def _run(self, command: messages.Command) -> Any:
        return self._run_each([command] * self._ranks)[0]

    def _run_each(self, commands: Sequence[messages.Command]) -> tuple[Any, list[messages.Done]]:
        """It waits for every shard, so no token comes from a pass that one did not finish."""
        if dropped := [self._dropped.popleft() for _ in range(len(self._dropped))]:
            self._run(messages.DropCheckpoints(dropped))
        try:
            self._group.send(commands[1:])
            result, done = self._rank.apply(commands[0])
            seconds = None if isinstance(commands[0], messages.Execute) else ANSWER_SECONDS
            answers = [done, *self._group.gather(messages.Done, seconds)]
            if any(answer.refused != done.refused for answer in answers):
                raise RunnerError("some ranks refused what others did")
        except Exception as error:
            self._group.abandon(error)
        if done.refused:
            raise result
        return result, answers

    def _gather_heads(self, command: messages.Command) -> Tensors:
        _, answers = self._run_each([command] * self._ranks)
        parts = [messages.unpack(answer.arrays) for answer in answers]
        return {name: np.concatenate([part[name] for part in parts], _HEADS) for name in parts[0]}

    def _split_heads(self, tensors: Tensors) -> list[dict[str, messages.Array]]:
        """A bad number lies in one rank's heads, so it is refused here, before any has changed."""
        for name, tensor in tensors.items():
            if tensor.ndim != 3 or tensor.shape[_HEADS] % self._ranks:
                raise LayoutError(f"{name[:80]!r} has the shape {tensor.shape}, not this model's")
        specs = {name: kv_layout.Spec(t.shape, self._dtype) for name, t in tensors.items()}
        whole = kv_layout.conform(tensors, specs)
        parts = {name: np.split(tensor, self._ranks, _HEADS) for name, tensor in whole.items()}
        return [
            messages.pack({n: p[rank] for n, p in parts.items()}) for rank in range(self._ranks)
        ]
