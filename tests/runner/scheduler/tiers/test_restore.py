"""On both engines: what is saved and when, and that a restored run is exact."""

import os
import threading
from functools import partial

import pytest

from runner.scheduler.tiers import restore
from runner.scheduler.tiers.disk import DiskTier, cache_files
from runner.scheduler.tiers.store import CacheStore
from tests.support.engines import checked_request, finish, on, prefilled, run, text

LENGTH = 300
IN_RAM = partial(CacheStore, 1 << 30, None)


@pytest.fixture
def disk(tmp_path):
    return lambda trims_anywhere: CacheStore(0, DiskTier(tmp_path, "m", 1 << 30), trims_anywhere)


def stopped_after(rig, disk, *requests):
    run(scheduler := rig.scheduler(store=disk), *requests)
    scheduler.save_all()
    scheduler.store.flush()


def asking(prompt, count=8):
    return checked_request(prompt, count, checkpoints=[len(prompt) - 3])


def test_after_a_restart_a_prompt_and_its_next_turn_are_restored_exactly(rig, disk):
    stopped_after(rig, disk, cold := asking(prompt := text(1, LENGTH)))
    scheduler = rig.scheduler(store=disk)
    reports = run(scheduler, again := asking(prompt))
    assert again.cached_tokens == LENGTH - prefilled(reports) >= LENGTH - 3
    assert (again.cache_sources, again.reply) == ({"disk": again.cached_tokens}, cold.reply)
    run(rig.scheduler(store=disk), turn := asking(cold.tokens + text(2, 10)))
    assert turn.cached_tokens >= len(cold.tokens) - 1
    rig.check(again, turn)


@on("llama", "gpt-oss", "qwen35")
def test_only_what_the_device_lacks_is_restored_and_beside_a_stream(rig, disk):
    stopped_after(rig, disk, asking(prompt := text(1, LENGTH)))
    scheduler = rig.scheduler(store=disk)
    run(scheduler, checked_request(prompt[:10], 1))
    scheduler.add(stream := checked_request(text(2, 10), 30))
    scheduler.step()
    run(scheduler, first := asking(prompt), second := asking([*prompt[:-3], 1, 2, 3, 4]))
    finish(scheduler, stream)
    assert first.cache_sources.keys() == {"device", "disk"}
    assert first.cached_tokens >= LENGTH - 3
    assert second.cached_tokens == LENGTH - 3
    rig.check(stream, first, second)


@on("llama", "gpt-oss")
def test_an_evicted_prompt_comes_back_from_ram(rig):
    scheduler = rig.tight(store=IN_RAM, slots=1)
    for seed in range(1, 6):
        run(scheduler, asking(text(seed, LENGTH)))
        while seed == 1 and not scheduler.engine.capabilities.trims_anywhere:
            scheduler.save_step()  # checkpoints share MLX's memory, and may be evicted unsaved
            if scheduler.save_due is None:
                break
    run(scheduler, again := asking(text(1, LENGTH)))
    assert again.cached_tokens >= LENGTH - 3
    assert again.cache_sources["ram"] > 0
    rig.check(again)


@on("llama")
def test_a_prompt_is_saved_once_it_has_been_idle_and_a_short_one_never(rig, disk, tmp_path):
    scheduler = rig.scheduler(store=disk)
    run(scheduler, asking(text(1, 100)))
    assert scheduler.save_due is None
    run(scheduler, asking(text(2, LENGTH)))
    assert scheduler.save_due == pytest.approx(1, abs=0.01)
    scheduler.now += 1.01
    for saved in (1, 2, 3):
        assert scheduler.save_due == 0
        scheduler.save_step()
        scheduler.store.flush()
        assert len(cache_files(tmp_path)) == saved
    assert scheduler.save_due is None


@on("llama", "gpt-oss", "qwen35")
def test_a_running_reply_is_saved_on_request_and_goes_on_unchanged(rig):
    scheduler = rig.scheduler(store=IN_RAM)
    scheduler.add(other := checked_request(text(2, 10), 40))
    scheduler.add(running := asking(text(1, LENGTH), 20))
    while len(running.reply) < 5:
        scheduler.step()
    saved = scheduler.save_prefix(running)
    while not saved.done():
        scheduler.save_step()
        scheduler.step()
    assert scheduler.store.match(running, len(running.tokens)).length >= LENGTH - 3
    finish(scheduler, running, other)
    rig.check(running, other)


@on("llama", "gpt-oss", "qwen35")
def test_a_file_cut_after_the_start_costs_only_a_prefill(rig, disk, tmp_path):
    stopped_after(rig, disk, cold := asking(prompt := text(1, LENGTH)))
    scheduler = rig.scheduler(store=disk)
    os.truncate(cache_files(tmp_path)[-2].path, 100)
    run(scheduler, again := asking(prompt))
    assert again.cached_tokens == 128 * scheduler.engine.capabilities.trims_anywhere
    assert again.reply == cold.reply
    rig.check(again)


@on("llama", "gpt-oss")
def test_a_hung_disk_or_a_cancel_leaves_no_half_restored_sequence(rig, disk, monkeypatch):
    stopped_after(rig, disk, asking(prompt := text(1, LENGTH)))
    scheduler, read, woken = rig.scheduler(store=disk), DiskTier.read, threading.Event()

    def hanging(*arguments):
        if (block := read(*arguments)).start:
            woken.wait()
        return block

    monkeypatch.setattr(DiskTier, "read", hanging)
    try:
        scheduler.add(cancelled := asking(prompt))
        run(scheduler, stream := checked_request(text(2, 10), 3))
        scheduler.drop(cancelled)
        monkeypatch.setattr(restore, "_READ_SECONDS", 0.1)
        run(scheduler, again := asking(prompt))
    finally:
        woken.set()
    assert again.cached_tokens <= 128
    rig.check(stream, again)


@on("llama")
def test_a_salt_holds_on_disk(rig, disk):
    stopped_after(rig, disk, checked_request(prompt := text(1, LENGTH), 2, cache_salt="a"))
    requests = [checked_request(prompt, 2, cache_salt=salt) for salt in ("b", "", "a")]
    run(rig.scheduler(store=disk), *requests)
    assert [request.cached_tokens for request in requests] == [0, 0, LENGTH - 1]
