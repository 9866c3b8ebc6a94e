"""What every rank does, head or shard. Equal commands keep their caches in step."""

import hashlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import load_config
from msgspec.structs import asdict

from runner.engines.interface import (
    CacheFull,
    Chunk,
    EngineSettings,
    LayoutError,
    StepPlan,
    Tensors,
    check_tokens,
)
from runner.engines.mlx.device import probe, set_wired_limit, use_threads
from runner.engines.mlx.engine import MlxEngine
from runner.engines.mlx.limits import spare_memory
from runner.engines.mlx.model import MlxModel, explaining_failure
from runner.engines.mlx.split import messages
from runner.engines.mlx.split.ring import free_address, join_ring
from runner.engines.mlx.state import Snapshot
from runner.engines.mlx.tokenizer import MlxTokenizer


def make_offer(path: Path, host: str) -> messages.Offer:
    with explaining_failure(path), ThreadPoolExecutor() as pool:
        config = json.dumps(load_config(path), sort_keys=True).encode()
        files = sorted(pool.map(_file_digest, path.glob("model*.safetensors")))
    digest = hashlib.sha256(b"".join([config, *files])).hexdigest()
    return messages.Offer(digest, probe().name.split()[0], free_address(host))


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def load_part(
    path: Path,
    ring: messages.Ring,
    settings: EngineSettings,
    progress: Callable[[float], None] | None = None,
) -> tuple[MlxModel, messages.Loaded]:
    """It returns once every rank has loaded its part."""
    use_threads(settings.threads)
    set_wired_limit(settings.wired_bytes, settings.memory_bytes)
    model = MlxModel(path, progress, join_ring(ring.rank, ring.addresses))
    return model, messages.Loaded(spare_memory(settings, probe(), model.weight_bytes))


class Rank:
    def __init__(
        self, path: Path, model: MlxModel, limits: messages.Limits, settings: EngineSettings
    ) -> None:
        settings = replace(settings, **asdict(limits))
        self.engine = MlxEngine(model, MlxTokenizer(path), settings)
        self._checkpoints: dict[int, Snapshot] = {}

    def apply(self, command: messages.Command) -> tuple[Any, messages.Done]:
        """The engine's result or its refusal, and a shard's answer.

        After an error that it raises, the ranks are out of step.
        """
        try:
            result = self._call(command)
        except (CacheFull, LayoutError) as refusal:
            # A traceback would keep checkpoints alive on this rank alone.
            return refusal.with_traceback(None), messages.Done(refused=True)
        exported = isinstance(command, messages.ExportTokens | messages.ExportCheckpoint)
        return result, messages.Done(arrays=messages.pack(result) if exported else {})

    def _call(self, command: messages.Command) -> Any:
        match command:
            case messages.Execute(chunks):
                return self._execute(StepPlan([Chunk(*fields) for fields in chunks]))
            case messages.Fork(source, target, length, checkpoint):
                snapshot = None if checkpoint is None else self._checkpoints[checkpoint]
                return self.engine.fork(source, target, length, snapshot)
            case messages.Free(sequence):
                self.engine.free(sequence)
            case messages.TakeCheckpoint(sequence, checkpoint):
                self._checkpoints[checkpoint] = self.engine.checkpoint(sequence)
                return self._checkpoints[checkpoint].nbytes
            case messages.DropCheckpoints(checkpoints):
                for checkpoint in checkpoints:
                    del self._checkpoints[checkpoint]
            case _:
                return self._transfer(command)

    def _transfer(self, command: messages.Transfer) -> Tensors | None:
        match command:
            case messages.ExportTokens(sequence, start, end):
                return self.engine.export_tokens(sequence, start, end)
            case messages.ExportCheckpoint(checkpoint, length):
                return self.engine.export_checkpoint(self._checkpoints[checkpoint], length)
            case messages.ImportTokens(sequence, start, end, arrays):
                self.engine.import_tokens(sequence, start, end, messages.unpack(arrays))
            case messages.ImportCheckpoint(sequence, length, arrays):
                self.engine.import_checkpoint(sequence, length, messages.unpack(arrays))
        return None

    def _execute(self, plan: StepPlan) -> dict[int, Exception]:
        for chunk in plan.chunks:
            check_tokens(self.engine, chunk.tokens, "prompt")
        ruined = dict(self.engine.execute(plan))
        # A sum that lost a peer reads as this rank's part alone. Only this call raises for it.
        mx.synchronize()
        for error in ruined.values():
            if not isinstance(error, FloatingPointError):  # NaN is the prompt's doing
                raise error
        return ruined
