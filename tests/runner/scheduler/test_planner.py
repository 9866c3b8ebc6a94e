"""The sizes of steps, on a simulated engine with the costs of machines that tests do not have."""

from bisect import bisect
from itertools import accumulate

import pytest

from runner.engines.interface import MediaSpan
from tests.support.engines import (
    PlainRequest,
    RecordingScheduler,
    SimulatedEngine,
    run,
    text,
    tokens_in,
)

LLAMACPP = {"shares_cells": True, "tile": 64}
GPU = {"shares_cells": True, "tile": 32, "prefill_overhead": 128}
MLX = {"pads": True, "tile": 4, "prefill_overhead": 32, "batch_size": 2048}


def simulate(capabilities, seconds, prompt=30_000, streams=1, prompts=1):
    """The steps that prefill long prompts, as their tokens and seconds."""
    scheduler = RecordingScheduler(SimulatedEngine(**capabilities), seconds=seconds)
    for seed in range(streams):
        scheduler.add(PlainRequest(text(seed, 5), 90_000))
    for _ in range(3):
        scheduler.step()
    scheduler.plans.clear()
    run(scheduler, *(PlainRequest(text(50 + n, prompt), 1) for n in range(prompts)))
    plans = [plan for plan in scheduler.plans if tokens_in(plan) > streams]
    return [(tokens_in(plan), seconds(plan)) for plan in plans]


def typical(steps):
    """The size of the steps that follow the first third of the tokens."""
    sizes = [tokens for tokens, _ in steps]
    index = bisect(list(accumulate(sizes)), sum(sizes) / 3)
    return max(sizes[index : index + 2])


def linear(speed, fixed=0.0):
    return lambda plan: fixed + tokens_in(plan) / speed


@pytest.mark.parametrize(
    ("speed", "streams", "expected"), [(30, 1, 64), (2200, 1, 192), (9000, 1, 512), (300, 0, 512)]
)
def test_prefill_comes_in_whole_tiles_that_keep_pauses_short(speed, streams, expected):
    steps = simulate(LLAMACPP, linear(speed), 6000, streams)
    assert typical(steps) == expected
    assert all(tokens % 64 == 0 for tokens, _ in steps[:-1])


@pytest.mark.parametrize("speed", [10, 300, 3000, 10**6])
def test_chunks_follow_the_speed_of_the_device(speed):
    def size(**traffic):
        return typical(simulate(MLX, linear(speed), min(max(40 * speed, 1500), 30_000), **traffic))

    for traffic, seconds in (({}, 0.1), ({"prompts": 2}, 0.2), ({"streams": 0}, 2)):
        slowest = max(seconds, 4 / speed * traffic.get("prompts", 1))
        assert size(**traffic) == pytest.approx(min(slowest * speed, 2048), rel=0.25, abs=4)


def experts_on_the_cpu(plan):
    """gpt-oss-120b on an RTX 3090: 380 tokens a second at 512 rows, and 1,682 at 4,096."""
    tokens = tokens_in(plan)
    return 1.19 + 0.000304 * tokens if tokens >= 32 else 0.04 * tokens


@pytest.mark.parametrize("streams", [0, 1, 4])
@pytest.mark.parametrize("overhead", [4096, 128], ids=["as declared", "as learnt"])
def test_a_large_fixed_cost_gets_large_chunks_also_beside_a_stream(streams, overhead):
    engine = GPU | {"batch_size": 4096, "prefill_overhead": overhead}
    steps = simulate(engine, experts_on_the_cpu, 60_000, streams)
    assert 2048 <= typical(steps) <= 4096
    assert 60_000 / sum(seconds for _, seconds in steps) > 1400


def test_a_pass_that_expands_the_whole_cache_is_not_cut_small():
    """GLM-4.7-Flash on MLX: any pass of several tokens pays for each cached one."""

    def seconds(plan):
        [chunk, *_] = plan.chunks
        return 0.02 + (tokens_in(plan) > 1) * 2e-4 * chunk.start + 0.002 * tokens_in(plan)

    steps = simulate(MLX, seconds, 16_000)
    least = 0.002 * 16_000
    assert sum(seconds for _, seconds in steps) < 2.5 * least
    assert typical(steps) > 500


def test_attention_alone_does_not_make_chunks_grow():
    def seconds(plan):
        return 0.02 + sum(len(c.tokens) * (0.002 + 1e-6 * c.start) for c in plan.chunks)

    assert max(seconds for _, seconds in simulate(MLX, seconds, 8000)[8:]) < 0.3
    assert {tokens for tokens, _ in simulate(LLAMACPP, seconds, 8000)[:-1]} == {64}


def test_a_long_conversation_does_not_pad_short_ones():
    def seconds(plan):
        padded = len(plan.chunks) * max(chunk.start for chunk in plan.chunks)
        return 0.04 + 1.1e-6 * padded + 0.002 * tokens_in(plan)

    room = (30_000 + 3 * 2000) * (128 << 10)
    for cache_bytes in (1 << 40, room):
        scheduler = RecordingScheduler(
            SimulatedEngine(**MLX, cache_bytes=cache_bytes), seconds=seconds
        )
        scheduler.add(long := PlainRequest(text(0, 30_000), 900))
        while not long.reply:
            scheduler.step()
        reports = run(scheduler, *(PlainRequest(text(n, 100 * n), 40) for n in (1, 2, 3)))
        assert max(report.decoded for report in reports) == 4
        batches = {tuple(c.start > 30_000 for c in plan.chunks) for plan in scheduler.plans[-40:]}
        assert (False, False, False) in batches
        assert all(batch == (True,) or not any(batch) for batch in batches)


@pytest.mark.parametrize("capabilities", [LLAMACPP, MLX])
def test_a_media_span_is_computed_and_reused_whole_or_not_at_all(capabilities):
    scheduler = RecordingScheduler(SimulatedEngine(**capabilities), chunk=16)
    prompt = [*text(1, 10), *[7] * 40, *text(2, 30)]

    def ask(digest, tokens=prompt):
        run(scheduler, request := PlainRequest(tokens, 1, media=[MediaSpan(10, 50, digest)]))
        return request.cached_tokens

    assert ask(b"cat") == 0
    chunks = [plan.chunks[0] for plan in scheduler.plans]
    assert [(c.start, len(c.tokens)) for c in chunks[:3]] == [(0, 10), (10, 40), (50, 16)]
    assert [c.media for c in chunks[:3]] == [None, MediaSpan(10, 50, b"cat"), None]
    assert (ask(b"dog"), ask(b"cat"), ask(b"dog", [*prompt[:50], 9])) == (10, 79, 50)
    run(scheduler, plain := PlainRequest(prompt, 1))
    assert plain.cached_tokens == 10


@pytest.mark.parametrize(("speed", "tokens"), [(10, 64), (60, 256), (200, 384)])
def test_with_no_stream_waiting_a_chunk_grows_to_its_efficient_size(speed, tokens):
    capabilities = LLAMACPP | {"efficient_chunk": 256}
    steps = simulate(capabilities, lambda plan: tokens_in(plan) / speed, 8000, streams=0)
    assert sorted(size for size, _ in steps)[len(steps) // 2] == tokens
