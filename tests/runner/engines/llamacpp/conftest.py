from contextlib import ExitStack, closing
from functools import cache

import pytest

from runner.engines import load_engine
from runner.engines.interface import EngineSettings
from tests.support.engines import ColdModel
from tests.support.random_gguf import ARCHITECTURES, random_gguf


@pytest.fixture(params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture
def load():
    """`load(path or architecture, **settings)` gives an engine that ends with the test."""
    with ExitStack() as stack:

        def loader(model, **settings):
            path = random_gguf(model) if isinstance(model, str) else model
            engine = load_engine("llamacpp", path, EngineSettings(threads=1, **settings))
            return stack.enter_context(closing(engine))

        yield loader


@pytest.fixture(scope="session")
def cold():
    """`cold(architecture)` is the reference for that random model."""
    return cache(lambda architecture: ColdModel(random_gguf(architecture)))
