import pytest

from runner.engines.interface import EngineSettings
from runner.engines.machine import Device
from runner.engines.mlx.limits import choose_limits, spare_memory
from runner.engines.mlx.state import CacheSize
from runner.errors import RunnerError
from tests.support.random_mlx import WINDOW

MIB, GIB = 1 << 20, 1 << 30
GPT_OSS = CacheSize(fixed=3 * MIB, per_token=24 << 10)
DENSE_8B = CacheSize(fixed=0, per_token=128 << 10)
RECURRENT = CacheSize(fixed=100 * MIB, per_token=0)


@pytest.mark.parametrize(
    ("size", "free", "slots", "context"),
    [
        (GPT_OSS, 32 * GIB, 16, 131_072),
        (GPT_OSS, 4 * GIB, 16, 86_997),
        (GPT_OSS, 0, 4, 10_538),
        (DENSE_8B, 6 * GIB, 10, 24_320),
        (RECURRENT, 3 * GIB, 10, 131_072),
    ],
)
def test_defaults_suit_the_memory(size, free, slots, context):
    limits = choose_limits(EngineSettings(), size, 131_072, free)
    assert (limits.slots, limits.context) == (slots, context)
    assert size.at(context) <= limits.cache_bytes <= max(free // 2, 256 * MIB)


def test_the_context_is_one_requests_whatever_the_slots():
    limits = choose_limits(EngineSettings(slots=64, context=8192), DENSE_8B, 131_072, 4 * GIB)
    assert (limits.slots, limits.context) == (64, 8192)


@pytest.mark.parametrize("settings", [{"context": 100_000}, {"cache_bytes": 1000}])
def test_a_context_that_cannot_fit_names_both_cures(settings):
    with pytest.raises(RunnerError, match="lower --context, or raise --cache-memory"):
        choose_limits(EngineSettings(**settings), DENSE_8B, 131_072, 4 * GIB)


def test_the_size_is_measured_from_the_model(mlx_rig):
    layer = 2 * 2 * 16 * 4  # a key and a value, each of two heads of 16 floats
    assert mlx_rig("llama").model.cache_size == (0, 2 * layer)
    assert mlx_rig("gpt_oss").model.cache_size == (WINDOW * layer, layer)
    assert mlx_rig("mamba").model.cache_size.per_token == 0


def test_the_memory_bound_sizes_the_cache_whatever_is_free():
    bound = EngineSettings(memory_bytes=10 * GIB)
    for free in (GIB, 12 * GIB):
        assert spare_memory(bound, Device("Metal", 16 * GIB, free), 4 * GIB) == 6 * GIB
