"""Two coordinators on a real Redis."""

import asyncio
import signal
from contextlib import asynccontextmanager

import pytest

from coordinator.cluster import affinity
from coordinator.store import CacheLimits, shared
from tests.coordinator.cluster.test_reasoning import calls_after, follow_up, restored
from tests.coordinator.cluster.test_routing import conversation, taker
from tests.support.cluster import in_loop, open_cluster, until
from tests.support.processes import RedisServer

KEYS = {"api_keys": ("limited:2",), "admin_key": "admin"}


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


@asynccontextmanager
async def pair(redis):
    async with (
        open_cluster(redis=redis.url, **KEYS) as one,
        open_cluster(redis=redis.url, **KEYS) as two,
    ):
        yield one, two


async def store_becomes(state, *clusters):
    for cluster in clusters:
        while (await cluster.get("/api/cluster"))["coordinator"]["store"] != state:
            await asyncio.sleep(0.05)


@in_loop
async def test_membership_affinity_reasoning_and_rates_are_shared(redis, monkeypatch):
    # A loaded machine must not look like a slow Redis.
    monkeypatch.setattr(affinity, "_LIMITS", CacheLimits(1 << 20, 60, timeout=5))
    monkeypatch.setattr(shared, "_SHORT_TIMEOUT", 5)
    async with pair(redis) as (one, two):
        node = await one.node("n")
        await until(lambda: node.peers == [two.address])

        here, there = await one.worker("home"), await two.worker("home")
        calls = await calls_after(one, here)
        assert await restored(two, there, follow_up(calls)) == "First é. Second."

        limited = [(one, here), (two, there)]
        for cluster, worker in limited:
            chat = cluster.chat(key="limited")
            await worker.answer()
            await chat
        for cluster, _ in limited:
            assert (await cluster.chat(key="limited")).response.status_code == 429

        others = [await two.worker(name) for name in "abcd"]
        for topic in "123":
            chat = one.chat(topic)
            await here.answer()
            await chat
            chat = two.chat(messages=conversation(topic, "Hi", "Go on"))
            await (await taker(there, *others)).answer()
            assert (await chat).nodes == ["home"]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@in_loop
async def test_chat_goes_on_without_redis_and_sharing_returns_with_it(redis, fate):
    async with pair(redis) as (one, two):
        node, here, there = await one.node("n"), await one.worker("w"), await two.worker("w")
        await until(lambda: node.peers)
        redis.signal_all(fate)

        calls = await calls_after(one, here, key="limited")
        assert await restored(one, here, follow_up(calls), key="limited") == "First é. Second."
        assert (await one.chat(key="limited")).response.status_code == 429
        await store_becomes("redis-down", one, two)
        assert await one.metric("redis_down") == 1
        assert node.peers == [two.address]

        redis.kill()
        with RedisServer(redis.port):
            await store_becomes("redis", one, two)
            calls = await calls_after(one, here)
            assert await restored(two, there, follow_up(calls)) == "First é. Second."
