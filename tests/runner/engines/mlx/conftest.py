from contextlib import ExitStack, closing
from functools import cache

import pytest

from runner.engines.interface import EngineSettings
from runner.engines.mlx.engine import MlxEngine
from runner.engines.mlx.model import Model
from runner.engines.mlx.prefill import Prefill
from runner.engines.mlx.tokenizer import MlxTokenizer
from tests.support.random_mlx import ARCHITECTURES, Oracle, write_model


class WatchedModel(Model):
    """Notes the rows and tokens of each pass."""

    def __init__(self, folder):
        self.passes = []
        super().__init__(folder)

    def __call__(self, inputs, cache):
        self.passes.append(inputs.shape)
        return super().__call__(inputs, cache)


class Rig:
    def __init__(self, folder, engines):
        self.model, self.oracle = WatchedModel(folder), Oracle(folder)
        self._tokenizer, self._engines = MlxTokenizer(folder), engines

    def engine(self, slots=8, speculate=False, **settings):
        settings = EngineSettings(slots=slots, speculate=speculate, **settings)
        self.model.passes.clear()
        return self._engines.enter_context(
            closing(MlxEngine(self.model, self._tokenizer, settings))
        )


@pytest.fixture(scope="session")
def rig_of(tmp_path_factory):
    with ExitStack() as engines:

        @cache
        def build(architecture="llama", **options):
            folder = write_model(tmp_path_factory.mktemp(architecture), architecture, **options)
            return Rig(folder, engines)

        yield build


@pytest.fixture(params=[name for name in ARCHITECTURES if name != "smollm3"])
def rig(request, rig_of):
    return rig_of(request.param)


@pytest.fixture
def llama(rig_of):
    return rig_of("llama")


@pytest.fixture(autouse=True)
def chunk(monkeypatch):
    """Fixes the prefill budget, which otherwise follows the clock. Call it to choose another."""

    def fix(tokens):
        monkeypatch.setattr(Prefill, "budget", lambda *_, **__: tokens)

    fix(256)
    return fix
