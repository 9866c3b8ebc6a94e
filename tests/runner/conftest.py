"""Tiny random models on both engines, each with a reference that uses no cache."""

from contextlib import ExitStack, closing
from functools import cache

import numpy as np
import pytest

from runner.engines import load_engine
from runner.engines.interface import EngineSettings
from runner.engines.mlx.engine import MlxEngine
from runner.engines.mlx.model import MlxModel
from runner.engines.mlx.tokenizer import MlxTokenizer
from tests.support import random_gguf, random_mlx
from tests.support.engines import ColdModel, RecordingScheduler, quick_step


class LlamaRig:
    window = random_gguf.WINDOW
    # More than all of a sliding window's cells, so that the first of them have been recycled.
    long = 1800

    def __init__(self, architecture, load, cold):
        self._architecture, self._load = architecture, load
        self._cold = cold(architecture)
        self.check = self._cold.check

    def logprobs(self, tokens):
        """A row for what follows each token."""
        return self._cold.logprobs(tokens, 0)

    def drafted(self, draft=None, **settings):
        """With a draft model of another architecture, or else with a copy of the model."""
        return self.scheduler(
            draft=random_gguf.random_gguf(draft or self._architecture), **settings
        )

    def scheduler(self, **settings):
        return self._load(self._architecture, **settings)

    def tight(self, **settings):
        """With a KV cache of 512 to 1,024 tokens."""
        size = {"llama": 140_000, "qwen35": 170_000}.get(self._architecture, 200_000)
        return self.scheduler(cache_bytes=size, **settings)


class MlxRig:
    window = random_mlx.WINDOW
    long = 5 * window

    def __init__(self, folder, build):
        self.folder, self._build = folder, build
        self.model, self.oracle = MlxModel(folder), random_mlx.Oracle(folder)
        self.check = self.oracle.check
        self._tokenizer = MlxTokenizer(folder)

    def logprobs(self, tokens):
        logits = self.oracle.logits(tokens)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    def drafted(self, draft=None, **settings):
        folder = self._build(draft).folder if draft else self.folder
        settings = EngineSettings(**{"slots": 8, "draft": folder} | settings)
        return RecordingScheduler(load_engine("mlx", self.folder, settings))

    def scheduler(self, chunk=None, slots=8, store=None, **settings):
        engine = MlxEngine(self.model, self._tokenizer, EngineSettings(slots=slots, **settings))
        return RecordingScheduler(engine, chunk, store=store)

    def tight(self, **settings):
        """With room for two requests of 150 tokens, and a few checkpoints."""
        size = self.model.cache_size
        return self.scheduler(cache_bytes=2 * size.at(150) + 3 * size.fixed, **settings)


@pytest.fixture
def llamacpp():
    """`llamacpp(path or architecture, **settings)` gives a scheduler that ends with the test."""
    with ExitStack() as stack:

        def load(model, chunk=None, store=None, seconds=quick_step, **settings):
            path = random_gguf.random_gguf(model) if isinstance(model, str) else model
            engine = load_engine("llamacpp", path, EngineSettings(**{"threads": 1} | settings))
            return RecordingScheduler(stack.enter_context(closing(engine)), chunk, seconds, store)

        yield load


@pytest.fixture(scope="session")
def cold():
    """`cold(architecture)` is the reference for that random GGUF."""
    return cache(lambda architecture: ColdModel(random_gguf.random_gguf(architecture)))


@pytest.fixture(scope="session")
def mlx_rig(tmp_path_factory):
    @cache
    def build(architecture="llama", **options):
        folder = tmp_path_factory.mktemp(architecture)
        return MlxRig(random_mlx.write_model(folder, architecture, **options), build)

    return build


@pytest.fixture(
    params=[f"llamacpp {name}" for name in random_gguf.ARCHITECTURES]
    + [f"mlx {name}" for name in random_mlx.ARCHITECTURES if name != "smollm3"]
)
def rig(request, llamacpp, cold, mlx_rig):
    """Each kind of cache on each engine. `parametrize("rig", names, indirect=True)` picks some."""
    engine, architecture = request.param.split()
    return mlx_rig(architecture) if engine == "mlx" else LlamaRig(architecture, llamacpp, cold)
