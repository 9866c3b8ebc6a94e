import pytest

from runner.engines.machine import Device
from runner.errors import RunnerError
from runner.models.spec import ModelSpec
from runner.node.memory import MemoryBudget
from runner.node.model_store import StoredModel
from tutti_proto.cluster_pb2 import ModelInfo


def stored(name, need, engine="llamacpp", named=False):
    return StoredModel(ModelSpec(name, engine, None), ModelInfo(size_bytes=need - 1), need, named)


def budget(models, loaded=(), limit=None, free=0):
    devices = {"mlx": Device("Metal", 60, free), "llamacpp": Device("Metal", 100, free)}
    return MemoryBudget(limit, devices, {model.spec.name: model for model in models}, loaded)


@pytest.mark.parametrize("free", [1, 50, 99])
@pytest.mark.parametrize("loaded", [(), ("a",), ("b",)])
def test_named_models_get_the_same_share_at_every_start(free, loaded):
    a, b = stored("a", 10, named=True), stored("b", 50, named=True)
    memory = budget([a, b, stored("unloaded", 30)], loaded, free=free)
    assert (memory.share(a), memory.share(b)) == (30, 70)


def test_a_share_is_bounded_by_the_flag_the_engine_and_the_loaded_models():
    a, b, mlx = stored("a", 10), stored("b", 50), stored("mlx", 20, "mlx")
    assert budget([a, b]).share(a) == 100
    assert budget([a, b], limit=40).share(a) == 40
    assert budget([a, b], loaded=["b"]).share(a) == 30
    assert budget([mlx]).share(mlx) == 60
    assert budget([b], limit=1).share(b) == 50


def test_a_model_must_fit_its_own_engine():
    memory = budget([])
    memory.check_fit(stored("a", 80))
    memory.check_fit(stored("a", 80, "mlx", named=True))
    with pytest.raises(RunnerError, match="raise --memory"):
        memory.check_fit(stored("a", 80, "mlx"))
