"""Planning for machines that tests do not have: limits first, and then placement."""

from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.engines.interface import EngineSettings
from runner.engines.llamacpp import device
from runner.engines.llamacpp.draft import DraftFile
from runner.engines.llamacpp.engine import is_mapped
from runner.engines.llamacpp.footprint import Footprint, Layer
from runner.engines.llamacpp.limits import choose_limits, plan_memory
from runner.engines.llamacpp.offload import MemoryBudget, Placement, memory_use, place
from runner.errors import RunnerError

KB, MB, GB = 1 << 10, 1 << 20, 1 << 30
# From the models' shapes: gpt-oss-20b in MXFP4, and Llama 3 8B and Gemma 3 27B at about 5 bits.
GPT_OSS = Footprint((Layer(28 * MB, 404 * MB),) * 24, 587 * MB, 587 * MB, 24 * KB, 5 * MB, 131072)
DENSE = Footprint((Layer(125 * MB),) * 32, 282 * MB, 411 * MB, 128 * KB, 0, 131072)
WINDOWED = Footprint((Layer(236 * MB),) * 62, GB, GB, 80 * KB, 442 * MB, 131072, tied=True)


def card(*gigabytes, host=28, shards=()):
    """A gigabyte of each card is set aside for compute buffers."""
    local, remote = (tuple(int((size - 1) * GB) for size in sizes) for sizes in (gigabytes, shards))
    return MemoryBudget(host * GB, local, remote, dedicated=bool(local))


def plan(model, room, **flags):
    settings = EngineSettings(**flags)
    limits = choose_limits(settings, model, room)
    cache = model.cache_bytes(limits.cells, limits.sequences)
    placement = place(settings, model, cache, room)
    return limits, placement, loads(model, cache, placement)


def loads(model, cache, placement):
    """Bytes on each device, dealt as llama.cpp deals them."""
    costs = [
        layer.dense + layer.experts * (index >= placement.cpu_moe) + cache // len(model.layers)
        for index, layer in enumerate(model.layers)
    ] + [model.output * (not placement.output_on_host)]
    costs = iter(costs[len(costs) - sum(placement.layers) :])
    return [sum(next(costs) for _ in range(count)) for count in placement.layers]


def test_gpt_oss_20b_runs_on_a_12_gb_card_with_a_few_experts_on_the_cpu():
    limits, placement, [load] = plan(GPT_OSS, card(11.6))
    assert placement.layers == (25,)
    assert 0 < placement.cpu_moe <= 6
    assert 10.6 * GB - 404 * MB < load <= 10.6 * GB
    assert limits.slots == 16
    assert limits.context >= 65536


@pytest.mark.parametrize(
    ("model", "room"),
    [
        (GPT_OSS, card(24)),
        (GPT_OSS, card(11.6)),
        (DENSE, card(4)),
        (WINDOWED, card(8, shards=[12])),
    ],
)
def test_memory_use_counts_what_lies_on_the_gpus_here(model, room):
    limits, placement, loads = plan(model, room)
    cache = model.cache_bytes(limits.cells, limits.sequences)
    total, on_gpu = memory_use(model, cache, placement, room)
    assert (total, on_gpu) == (model.weights + cache, pytest.approx(loads[-1], abs=KB))


def test_a_draft_and_its_cache_share_the_card_with_the_model():
    size = Footprint((Layer(40 * MB),) * 16, 280 * MB, 280 * MB, 32 * KB, 0, 131072, tied=True)
    draft, room = DraftFile("model", Path("draft.gguf"), size), card(10)
    limits, placement = draft.plan_memory(EngineSettings(), DENSE, room)
    caches = (DENSE.per_token + size.per_token) * limits.cells
    assert placement.layers == (33,)
    assert DENSE.weights + size.weights + caches <= room.local[0]
    with pytest.raises(RunnerError, match=r"draft\.gguf does not fit beside the model: it needs"):
        draft.plan_memory(EngineSettings(), DENSE, card(1.5))


def test_a_card_with_room_takes_everything_and_the_whole_context():
    limits, placement, _ = plan(GPT_OSS, card(24))
    assert (placement, limits.context) == (Placement((25,)), 131072)


def test_a_dense_model_leaves_its_first_layers_on_the_cpu():
    _, placement, [load] = plan(DENSE, card(4))
    assert 0 < placement.layers[0] < 33
    assert 3 * GB - 150 * MB < load <= 3 * GB


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"gpu_layers": 0}, Placement((0,))),
        ({"gpu_layers": 10}, Placement((10,))),
        ({"gpu_layers": 999, "cpu_moe": 0}, Placement((25,))),
        ({"cpu_moe": -1}, Placement((25,), 24)),
        ({"cpu_moe": 999}, Placement((25,), 24)),
        ({"cpu_moe": 12}, Placement((25,), 12)),
    ],
)
def test_flags_override_the_plan(flags, expected):
    assert plan(GPT_OSS, card(11.6), **flags)[1] == expected


def test_a_dense_model_that_just_fits_stays_whole_with_a_shorter_context():
    limits, placement, _ = plan(DENSE, card(6.4))
    assert placement == Placement((33,))
    assert 8192 <= limits.context < 10_000


def test_experts_on_the_cpu_leave_room_for_the_whole_context():
    assert plan(GPT_OSS, card(8), cpu_moe=-1)[0].context == 131072


def test_without_experts_on_the_cpu_fewer_layers_fit():
    assert 15 < plan(GPT_OSS, card(11.6), cpu_moe=0)[1].layers[0] < 25


def test_a_head_without_a_gpu_holds_as_much_as_an_equal_shard():
    _, placement, [remote] = plan(DENSE, card(host=8, shards=[9]), context=256, cache_bytes=32 * MB)
    assert placement.output_on_host
    assert remote / (DENSE.weights + DENSE.input) == pytest.approx(0.5, abs=0.03)


def test_a_card_and_a_shard_hold_what_neither_could():
    _, placement, held = plan(WINDOWED, card(12, shards=[16]))
    assert sum(placement.layers) == 63
    assert held[0] <= 15 * GB
    assert held[1] <= 11 * GB


@given(
    st.sampled_from([GPT_OSS, DENSE, WINDOWED]),
    st.lists(st.floats(1, 90), min_size=1, max_size=3),
    st.lists(st.floats(1, 90), max_size=2),
)
def test_no_device_is_given_more_than_it_has(model, cards, shards):
    room = card(*cards, shards=shards)
    limits, _, held = plan(model, room)
    assert all(load <= free for load, free in zip(held, room.devices, strict=True))
    assert 4096 <= limits.context <= limits.cells
    assert 1 <= limits.slots < limits.sequences <= 256


@pytest.mark.parametrize("gigabytes", [7, 16, 64])
def test_the_pool_is_sized_by_memory_and_not_by_slots(gigabytes):
    room = card(host=gigabytes)
    few, many = (plan(DENSE, room, slots=slots)[0] for slots in (4, 32))
    assert few.context == many.context
    assert DENSE.weights + many.cells * DENSE.per_token < gigabytes * GB


def test_a_busy_mac_keeps_every_layer_on_its_gpu_and_takes_a_smaller_pool():
    idle, busy = (plan(DENSE, MemoryBudget(free * GB, (23 * GB,))) for free in (28, 7))
    assert idle[1] == busy[1] == Placement((33,))
    assert busy[0].cells * DENSE.per_token < 2 * GB < idle[0].cells * DENSE.per_token
    assert plan(DENSE, MemoryBudget(3 * GB, (23 * GB,)), context=32768)[0].context == 32768


def test_large_windows_get_fewer_slots():
    assert 1 < plan(WINDOWED, card(24))[0].slots < 16


def test_the_bound_on_the_cache_holds_with_its_checkpoints():
    limits = plan(GPT_OSS, card(24), cache_bytes=GB)[0]
    assert GPT_OSS.cache_bytes(limits.cells, limits.sequences) + limits.checkpoint_bytes <= GB


def test_a_model_that_states_no_context_gets_a_modest_one():
    assert plan(replace(DENSE, trained_context=0), card(24))[0].context == 4096


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ({"context": 131072}, "lower --context"),
        ({"cache_bytes": MB}, "allow more memory"),
        ({"slots": 257}, "lower --slots"),
    ],
)
def test_what_cannot_fit_is_refused_with_a_cure(flags, cure):
    with pytest.raises(RunnerError, match=cure):
        plan(DENSE, card(host=8), **flags)


def test_the_summary_says_where_the_layers_are():
    gpu = device.Processor(0, "CUDA", "RTX 3060", 0, 0, False)
    assert device.summary([], Placement(), 24) == "CPU"
    assert device.summary([gpu], Placement((0,)), 24) == "CPU"
    assert (
        device.summary([gpu], Placement((20,)), 24) == "CUDA (RTX 3060): 20 layers + CPU: 5 layers"
    )
    assert (
        device.summary([gpu], Placement((25,), 4), 24)
        == "CUDA (RTX 3060) + CPU: the experts of 4 layers"
    )


@pytest.mark.parametrize(
    ("memory", "flags", "batch_size"),
    [
        (card(11.6), {}, 2048),
        (card(24), {"cpu_moe": -1}, 4096),
        (card(11.6), {"batch_size": 1024}, 1024),
        (card(24), {}, 512),
        (card(), {"cpu_moe": -1}, 512),
    ],
)
def test_experts_on_the_cpu_get_a_large_batch_and_room_for_it(memory, flags, batch_size):
    limits, placement = plan_memory(EngineSettings(**flags), GPT_OSS, memory)
    assert limits.batch_size == batch_size
    held = loads(GPT_OSS, GPT_OSS.cache_bytes(limits.cells, limits.sequences), placement)
    assert sum(held) + (batch_size - 512) * 512 * KB <= memory.offloaded


def test_experts_on_the_cpu_are_pinned_if_the_host_has_room():
    _, placement = plan_memory(EngineSettings(cpu_moe=-1), GPT_OSS, card(8))
    assert not is_mapped(GPT_OSS, card(8), placement, free=28 * GB)
    assert is_mapped(GPT_OSS, card(8), placement, free=11 * GB)
