import shutil

import pytest

from runner.models.catalog import Catalog
from runner.models.spec import parse_spec
from tests.support.fake_hub import local_hub
from tests.support.models import scripted_model


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr("runner.models.hub._RETRY_SECONDS", 0)
    with local_hub(monkeypatch, tmp_path) as hub:
        yield hub


@pytest.fixture
def spec():
    catalog = Catalog.load()
    return lambda text, engine="llamacpp": parse_spec(str(text), catalog, engine)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A small safetensors model that a test may change, and an empty cache of conversions."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(scripted_model("gemma", "mlx"), tmp_path / "model")


@pytest.fixture(scope="session")
def gguf_bytes():
    return scripted_model("gemma", "llamacpp").read_bytes()
