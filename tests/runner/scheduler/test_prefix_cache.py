"""On both engines, what is reused, what is evicted, and that a cached run is exact."""

import gc
import weakref

import mlx.core as mx
import pytest

from runner.scheduler.prefix_cache import CachedSequence, common_length
from tests.support.engines import RARE, checked_request, finish, on, prefilled, run, text


def test_a_repeated_prompt_computes_only_its_last_token(rig):
    scheduler, prompt = rig.scheduler(), text(1, rig.long)
    run(scheduler, cold := checked_request(prompt, 2 * rig.window))
    reports = run(scheduler, warm := checked_request(prompt, 2 * rig.window))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, len(prompt) - 1)
    assert (prefilled(reports), warm.reply) == (1, cold.reply)
    rig.check(warm)


def test_the_next_turn_goes_on_from_the_reply(rig):
    scheduler = rig.scheduler(speculate=False)
    run(scheduler, first := checked_request(text(1, rig.long), 20))
    reports = run(scheduler, second := checked_request(first.tokens + text(2, 10), 20))
    assert (first.cached_tokens, second.cached_tokens) == (0, len(first.tokens) - 1)
    assert prefilled(reports) == 11
    rig.check(first, second)


def test_turns_that_drop_long_reasoning_reuse_the_prompt_before_it(rig):
    scheduler = rig.scheduler(slots=2)
    prompt, reusable = text(1, 3 * rig.window), 0
    for turn in range(3):
        count = rig.long * 7 // 9 if turn == 0 else rig.window + 2
        request = checked_request([*prompt, RARE, 8], count, checkpoints=[len(prompt)])
        run(scheduler, request)
        assert request.cached_tokens == reusable
        rig.check(request)
        prompt, reusable = prompt + text(10 + turn, 3 * rig.window), len(prompt)


def test_requests_that_arrive_together_compute_their_system_prompt_once(rig):
    system = text(1, rig.long)
    requests = [checked_request(system + text(seed, 3 + seed), 10) for seed in range(8)]
    reports = run(rig.scheduler(), *requests)
    assert prefilled(reports) == len(system) + sum(range(3, 11))
    assert [request.cached_tokens for request in requests] == [0] + [len(system)] * 7
    assert max(report.decoded for report in reports) == 8
    rig.check(*requests[:4])


def test_a_place_where_one_prompt_branched_off_serves_the_next(rig):
    scheduler, system = rig.scheduler(slots=1), text(1, 12 * rig.window)
    requests = [checked_request(system + text(seed, rig.long * 7 // 9), 5) for seed in range(3)]
    for request in requests:
        run(scheduler, request)
    second = len(system) * scheduler.engine.capabilities.trims_anywhere
    assert [request.cached_tokens for request in requests] == [0, second, len(system)]
    rig.check(*requests)


def test_a_request_branches_from_ones_that_are_decoding(rig):
    scheduler, system = rig.scheduler(), text(1, 5 * rig.window)
    running = checked_request([*system, 1, 2], rig.window + 12, checkpoints=[len(system)])
    scheduler.add(running)
    scheduler.add(other := checked_request(text(2, 5 * rig.window), rig.window + 12))
    while len(running.reply) < rig.window + 2:
        scheduler.step()
    scheduler.add(late := checked_request([*system, 3, 4], 6))
    finish(scheduler, running, other, late)
    assert late.cached_tokens == len(system)
    rig.check(running, other, late)


def test_a_cancelled_prompt_keeps_what_was_computed(rig):
    scheduler, prompt = rig.scheduler(chunk=16), text(1, 40)
    scheduler.add(cancelled := checked_request(prompt, 5))
    computed = scheduler.step().prefilled
    scheduler.drop(cancelled)
    assert scheduler.prefill_backlog == 0
    run(scheduler, again := checked_request(prompt, 5))
    assert (cancelled.reply, again.cached_tokens, computed) == ([], 16, 16)
    rig.check(again)


@on("llama", "gpt-oss")
def test_only_requests_with_the_same_salt_share_a_prefix(rig):
    scheduler, prompt = rig.scheduler(), text(1, 100)
    together = [checked_request(prompt, 3, cache_salt=salt) for salt in ("a", "b", "")]
    assert prefilled(run(scheduler, *together)) == 300
    later = [checked_request(prompt, 3, cache_salt=salt) for salt in ("c", "a", "b", "")]
    for request in later:
        run(scheduler, request)
    assert [request.cached_tokens for request in together + later] == [0, 0, 0, 0, 99, 99, 99]
    rig.check(*together, *later)


@on("llama")
def test_the_least_recently_used_prefix_loses_its_tail_first(rig):
    if rig.long > 100:
        scheduler = rig.scheduler(cache_bytes=1024 * 256)
    else:
        scheduler = rig.scheduler(cache_bytes=rig.model.cache_size.at(1024 + 2 * 256))
    old, recent = text(1, 400), text(2, 400)
    for prompt in (old, recent, text(3, 300)):
        run(scheduler, checked_request(prompt, 1))
    requests = [checked_request(recent, 1), checked_request(old, 1)]
    for request in requests:
        run(scheduler, request)
    assert requests[0].cached_tokens == 399
    assert 200 < requests[1].cached_tokens < 399
    rig.check(*requests)


@on("llama")
def test_a_prefix_that_is_in_use_outlasts_newer_ones(rig):
    size = 1024 * 256 if rig.long > 100 else rig.model.cache_size.at(1100)
    scheduler, kept = rig.scheduler(cache_bytes=size, context=400), text(0, 251)
    run(scheduler, checked_request(kept, 1))
    for n in range(1, 7):
        run(scheduler, checked_request(text(n, 251), 1))
        run(scheduler, again := checked_request([*kept[:200], n], 1))
        assert again.cached_tokens >= 200
    run(scheduler, oldest := checked_request(text(1, 251), 1))
    assert oldest.cached_tokens == 0


@on("gpt-oss", "mamba", "qwen35", engines=["llamacpp"])
def test_checkpoints_stay_under_their_own_bound(rig):
    scheduler, bound = rig.scheduler(cache_bytes=300_000), 300_000 // 4
    alive, checkpoint = weakref.WeakValueDictionary(), scheduler.engine.checkpoint

    def tracked(sequence):
        state = checkpoint(sequence)
        alive[id(state)] = state
        return state

    scheduler.engine.checkpoint = tracked
    for seed in range(12):
        run(scheduler, request := checked_request(text(seed, 120), 3, checkpoints=[40, 80, 119]))
        assert 0 < sum(state.nbytes for state in alive.values()) <= bound
    rig.check(request)


@on("mamba", engines=["mlx"])
def test_checkpoints_go_before_any_request_is_preempted(rig):
    scheduler = rig.scheduler(cache_bytes=3 * rig.model.cache_size.fixed, speculate=False)
    requests = [checked_request(text(n, 12), 6, checkpoints=[3, 6, 9]) for n in range(2)]
    reports = run(scheduler, *requests)
    assert prefilled(reports) == 2 * 12
    assert {report.decoded for report in reports} == {0, 2}
    rig.check(*requests)


@on("mamba", "qwen35")
def test_many_checkpoints_thin_out_in_the_middle(rig):
    scheduler, system = rig.scheduler(), text(1, 40)
    run(scheduler, checked_request(system, 1, checkpoints=range(2, 40, 3)))
    forks = [checked_request([*system[:length], RARE], 1) for length in (15, 38)]
    run(scheduler, *forks)
    assert [request.cached_tokens for request in forks] == [5, 38]
    rig.check(*forks)


@on("llama", "gpt-oss", "qwen35", engines=["mlx"])
def test_memory_stays_under_the_bound(rig):
    bound = 3 * rig.model.cache_size.at(500)
    scheduler = rig.scheduler(cache_bytes=bound, context=500)
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    for n in range(5):
        prompts = (text(2 * n + m, 400) for m in range(2))
        run(scheduler, *(checked_request(prompt, 2, checkpoints=[30, 60]) for prompt in prompts))
    gc.collect()
    mx.synchronize()
    assert bound / 3 < mx.get_active_memory() - before < bound * 1.05


@pytest.mark.parametrize("length", [0, 1, 31, 32, 33, 1023, 1024, 1025, 1800])
def test_common_length(length):
    tokens = text(1, 1800)
    whole, edited = CachedSequence(0, tokens), [*tokens[:length], RARE, *tokens[length + 1 :]]
    assert common_length(whole, CachedSequence(1, edited)) == length
    assert common_length(CachedSequence(1, tokens[:length]), whole) == length
