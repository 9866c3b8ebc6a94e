"""Ranks on loopback say what one does. The `check_*` functions run in a head's process."""

import gc
import os
import sys
import threading
from contextlib import ExitStack, closing
from functools import partial
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import psutil
import pytest

from runner.engines import load_engine
from runner.engines.interface import (
    CacheFull,
    EngineSettings,
    LayoutError,
    SamplingParams,
)
from runner.engines.mlx.split import ring
from runner.errors import RunnerError
from runner.scheduler.tiers.disk import DiskTier
from runner.scheduler.tiers.store import CacheStore
from tests.support import random_mlx
from tests.support.engines import RecordingScheduler, checked_request, run, saying, text
from tests.support.mlx_shards import as_head, shard_of
from tests.support.random_mlx import POISON, Oracle, write_model
from tests.support.sequences import Sequence

MIB = 1 << 20


def load(folder, *shards, **settings):
    return load_engine("mlx", folder, EngineSettings(threads=1, shards=shards, **settings))


def check_replies(engine, folder):
    scheduler, prompt = RecordingScheduler(engine), text(1, 60)
    seeded = SamplingParams(seed=3, frequency_penalty=0.3)
    batch = [checked_request(text(2, 9), 12), checked_request(text(3, 30), 20, seeded)]
    batch += [checked_request(prompt + text(seed, 5), 10) for seed in (4, 5)]
    run(scheduler, *batch)
    assert max(step.sequences for step in scheduler.passes) == 4
    assert batch[3].cached_tokens == 60

    edited = [*prompt[:25], 91, *prompt[26:]]  # a draft is wrong there
    run(scheduler, drafted := checked_request(prompt, 60, guide=saying(edited)))
    assert drafted.reply == edited
    assert any(chunk.outputs > 2 for plan in scheduler.plans for chunk in plan.chunks)
    run(scheduler, following := checked_request([*drafted.tokens, 1], 5))
    assert following.cached_tokens >= 119
    Oracle(folder).check(*batch, drafted, following)


def check_transfers(split, whole):
    """Each reads the other's export, and goes on as after its own prefill."""
    sources = [Sequence(engine, 100).read(text(6, 40)) for engine in (split, whole)]
    exports = [source.save() for source in sources]
    expected = sources[1].follow([7, 8])
    for engine, saved in zip((whole, split), exports, strict=True):
        name, tensor = max((tensors := saved.blocks[0, 40]).items())
        spoiled = tensor.copy()
        spoiled[0, -1, 0] = np.nan  # in the last rank's heads
        for bad in (spoiled, tensor[:, :1], tensor[1:], tensor.astype(np.int32)):
            with pytest.raises(LayoutError):
                engine.import_tokens(101, 0, 40, tensors | {name: bad})
        restored = Sequence(engine, 101).restore(saved)
        np.testing.assert_allclose(restored.follow([7, 8]), expected, atol=2e-3)


def check_saved_prompts(engine, folder):
    """The second scheduler finds the engine empty, as after a restart."""
    disk = partial(CacheStore, 0, DiskTier(folder / "saved", "m", 1 << 30))
    for sources in (set(), {"disk"}):
        scheduler = RecordingScheduler(engine, store=disk)
        run(scheduler, request := checked_request(text(7, 300), 4))
        assert request.cache_sources.keys() == sources
        Oracle(folder).check(request)
        scheduler.save_all()
        scheduler.store.flush()
        for sequence in {chunk.sequence for plan in scheduler.plans for chunk in plan.chunks}:
            engine.free(sequence)
    assert request.cached_tokens == 299


def check_model(folder, shards, exports):
    with closing(load(folder, *shards)) as split, closing(load(folder)) as whole:
        assert f"{len(shards)} shard" in split.device
        assert split.capabilities.exports == exports
        if exports:
            check_transfers(split, whole)
            check_saved_prompts(split, folder)
        check_replies(split, folder)


@pytest.mark.parametrize(
    ("architecture", "ranks", "bits", "exports"),
    [
        ("llama", 2, None, True),
        ("qwen3", 4, 4, True),
        ("gpt_oss", 2, None, True),
        ("qwen3_5", 2, None, False),
    ],
)
def test_ranks_give_the_tokens_of_one(tmp_path, architecture, ranks, bits, exports):
    wider = {"num_key_value_heads": 4, "head_dim": 32, "intermediate_size": 128}
    changes = {"qwen3": wider | {"rope_theta": 1e6}, "qwen3_5": {"linear_num_key_heads": 2}}
    config = random_mlx.ARCHITECTURES.get(architecture, {}) | changes.get(architecture, {})
    with patch.dict(random_mlx.ARCHITECTURES, {architecture: config}):
        write_model(tmp_path, architecture, bits=bits)
    with ExitStack() as stack:
        shards = [stack.enter_context(shard_of(tmp_path)) for _ in range(ranks - 1)]
        as_head(check_model, tmp_path, shards, exports)


def check_memory(folder, shard, shard_memory):
    with closing(load(folder, shard, memory_bytes=8 * shard_memory)) as engine:
        gc.collect()
        held, part = mx.get_active_memory(), engine.capabilities
    with closing(load(folder)) as engine:
        whole = engine.capabilities
    assert held < 0.55 * whole.weight_bytes
    assert part.weight_bytes == pytest.approx(held, rel=0.02)
    assert part.token_bytes == whole.token_bytes  # of both ranks, each with half of the heads
    assert part.cache_bytes == pytest.approx(2 * (shard_memory - part.weight_bytes) / 3, abs=2)


def test_a_rank_holds_its_part_and_the_smallest_bounds_the_cache(tmp_path):
    with patch.dict(random_mlx.ARCHITECTURES, llama={"intermediate_size": 8192}):
        write_model(tmp_path)
    with shard_of(tmp_path, memory_bytes=600 * MIB) as shard:
        as_head(check_memory, tmp_path, shard, 600 * MIB)


def check_a_full_cache(folder, shard):
    with closing(load(folder)) as whole:
        room = whole.capabilities.sequence_bytes * 2 + whole.capabilities.token_bytes * 260
    with closing(load(folder, shard, cache_bytes=room, slots=4)) as engine:
        sequence = Sequence(engine).read(text(1, 20))
        checkpoints = [engine.checkpoint(0) for _ in range(200)]
        with pytest.raises(CacheFull):
            sequence.follow([7])
        checkpoints.clear()
        sequence.follow([7])
        engine.free(0)

        harmless = SamplingParams({POISON: -100}, temperature=0)
        requests = [checked_request(text(seed, 60), 40, harmless) for seed in range(3)]
        poisoned = checked_request([1, POISON, 2, 3], 5)
        run(RecordingScheduler(engine), poisoned, *requests)
    assert isinstance(poisoned.error, FloatingPointError)
    Oracle(folder).check(*requests)


def test_ranks_stay_in_step_through_a_full_cache_and_a_prompt_that_gives_nan(tmp_path):
    with shard_of(write_model(tmp_path, "gpt_oss", poisoned=True)) as shard:
        as_head(check_a_full_cache, tmp_path, shard)


def check_a_lost_rank(folder, shard, parent):
    engine = load(folder, shard)
    [rank] = [
        p for p in psutil.Process(parent).children() if "runner.engines.mlx.split" in p.cmdline()
    ]
    rank.suspend()
    patch("runner.engines.mlx.split.group._end_worker", sys.exit).start()
    with patch("runner.engines.mlx.split.engine.ANSWER_SECONDS", 0.1), pytest.raises(SystemExit):
        engine.free(0)
    threading.Timer(0.3, rank.kill).start()
    with pytest.raises(SystemExit):
        Sequence(engine).follow([7])


def test_a_frozen_or_killed_rank_ends_the_worker_and_gives_no_token(tmp_path):
    with shard_of(write_model(tmp_path)) as shard:
        as_head(check_a_lost_rank, tmp_path, shard, os.getpid())


def test_a_ring_whose_neighbour_never_comes_gives_up(monkeypatch):
    monkeypatch.setattr(ring, "FORM_SECONDS", 0.2)
    with patch.dict(os.environ), pytest.raises(RunnerError, match=r"did not form.*firewalls"):
        ring.join_ring(0, [ring.free_address("127.0.0.1") for _ in range(2)])
