"""How MLX batches, pads and overlaps. The scheduler's tests check all that both engines share."""

import io

import mlx.core as mx
import pytest

from runner.engines.interface import Next, SamplingParams
from runner.engines.mlx.state import arrays_of
from tests.support.engines import PlainRequest, checked_request, finish, mask_of, run, text
from tests.support.random_mlx import ARCHITECTURES, POISON, WINDOW

SAFE = SamplingParams(seed=1, logit_bias={POISON: -100})


def request_of(length, count=12, *arguments, **options):
    return checked_request(text(length, length), count, *arguments, **options)


def test_seeded_and_guided_requests_share_every_pass(mlx_rig):
    odd = Next(mask=mask_of(range(1, POISON, 2)))
    penalized = SamplingParams(seed=1, top_p=0.8, repetition_penalty=1.5, frequency_penalty=1)
    requests = [
        request_of(5),
        request_of(6, 12, SamplingParams(seed=1)),
        request_of(7, 12, SamplingParams(seed=2)),
        request_of(8, 12, penalized),
        request_of(9, 12, SamplingParams(seed=3, logit_bias={4: 5.0}), guide=lambda _: odd),
    ]
    reports = run(scheduler := mlx_rig().scheduler(), *requests)
    assert scheduler.passes == [(5, 8)] + [(5, 1)] * 12
    assert reports[0] == (5 + 6 + 7 + 8 + 9, 5)
    mlx_rig().check(*requests)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_short_prompts_share_a_pass(mlx_rig, architecture):
    rig, lengths = mlx_rig(architecture), (5, 2, 5, WINDOW + 1, 17)
    requests = [checked_request(text(n, size), WINDOW + 2) for n, size in enumerate(lengths)]
    run(scheduler := rig.scheduler(chunk=256), *requests)
    assert scheduler.passes[0] == ((2, 4) if scheduler.engine.capabilities.recurrent else (5, 16))
    rig.check(*requests)


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "qwen3_5"])
def test_a_long_sequence_and_short_ones_decode_apart(mlx_rig, architecture):
    rig = mlx_rig(architecture)
    scheduler = rig.scheduler(
        cache_bytes=rig.model.cache_size.at(600) + 3 * rig.model.cache_size.at(200)
    )
    scheduler.add(long := request_of(600, 40))
    while not long.reply:
        scheduler.step()
    short = [request_of(length) for length in (5, 9, 12)]
    reports = run(scheduler, *short)
    assert max(report.decoded for report in reports) == 4, "a short request had to wait"
    assert all(len({c.start > 500 for c in plan.chunks}) == 1 for plan in scheduler.plans)
    finish(scheduler, long)
    rig.check(long, *short)


@pytest.mark.parametrize("guided", [False, True])
def test_only_a_guided_request_holds_up_the_next_pass(mlx_rig, guided):
    scheduler, launched = mlx_rig().scheduler(), []
    request = request_of(
        5, 10, guide=lambda _: launched.append(len(scheduler.plans)), guided=guided
    )
    run(scheduler, request, request_of(6, 10))
    # Pass 1 is the prefill, so the fifth token comes from pass 6.
    assert launched[5] == (6 if guided else 7)


@pytest.mark.parametrize("guided", [True, False])
def test_nan_logits_cost_their_neighbours_nothing(mlx_rig, guided):
    rig = mlx_rig("gpt_oss", poisoned=True)
    bad = request_of(
        6, 12, SAFE, guide=lambda r: len(r.reply) == 3 and Next((POISON,)), guided=guided
    )
    good = [request_of(5, 12, SAFE), request_of(9, 12, SAFE)]
    run(scheduler := rig.scheduler(), good[0], bad, good[1])
    assert bad.error is not None
    run(scheduler, retry := request_of(6, 6, SAFE))
    rig.check(*good, retry)


def test_a_prompt_that_gives_nan_fails_alone_and_is_not_reused(mlx_rig):
    rig = mlx_rig("llama", poisoned=True)
    bad, good = PlainRequest([*text(20, 20), POISON, 1], 4), request_of(21, 4, SAFE)
    run(scheduler := rig.scheduler(), bad, good)
    run(scheduler, later := request_of(20, 4, SAFE))
    assert "NaN" in str(bad.error)
    rig.check(good, later)


def test_unread_counters_do_not_pile_up(mlx_rig):
    scheduler, pending = mlx_rig("smollm3").scheduler(), []
    for length in (3, 4):
        scheduler.add(request_of(length, 400))
    for _ in range(70):
        scheduler.step()
        graph = io.StringIO()
        mx.export_to_dot(graph, arrays_of(scheduler.engine._caches.merged([0, 1])))
        pending.append(graph.getvalue().count("Add"))
    assert pending[-1] < 20 < max(pending)


@pytest.mark.parametrize("architecture", ["gemma4_text", "qwen3_5"])
def test_half_precision_runs_as_it_would_on_a_gpu(mlx_rig, monkeypatch, architecture):
    full = mlx_rig(architecture)
    monkeypatch.setattr("runner.engines.mlx.model.on_cpu", lambda: False)
    rig = mlx_rig(architecture, dtype=mx.bfloat16)
    samplings = [
        SamplingParams(temperature=0),
        SamplingParams(temperature=0, logit_bias={1: 50, 2: 50}),
        SamplingParams(seed=1, top_k=5, repetition_penalty=1.2, frequency_penalty=0.4),
    ]
    requests = [request_of(20 + n, 6, sampling) for n, sampling in enumerate(samplings)]
    run(rig.scheduler(), *requests)
    assert rig.model.weight_bytes * 2 == full.model.weight_bytes
    for request in requests:
        logits = rig.oracle.logits(request.tokens)[request.prompt_length - 1]
        assert (request.error, len(request.reply)) == (None, 6)
        assert logits.max() - logits[request.logprobs[0].top[0][0]] < 0.3
