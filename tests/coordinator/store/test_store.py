"""One interface, embedded and on a real Redis."""

import asyncio
import secrets
from pathlib import Path

import pytest

from coordinator.errors import StartupError
from coordinator.settings import Settings
from coordinator.store import CacheLimits, open_store
from tests.support.cluster import in_loop
from tests.support.processes import RedisServer


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["embedded", "redis"])
def url(request, redis):
    return redis.url if request.param == "redis" else None


def store_at(url):
    return open_store(Settings(home=Path(), redis=url))


async def eventually(cache, keys, values):
    while await cache.get(keys) != values:
        await asyncio.sleep(0.01)


@in_loop
async def test_a_cache_is_bounded_and_expires(url):
    async with store_at(url) as store:
        cache = store.cache("bounded", CacheLimits(max_bytes=3000, lifetime=60, timeout=5))
        for key in "abac":
            cache.put(key, key.encode() * 1000)
        cache.put("huge", b"x" * 3000)
        await eventually(cache, [*"abc", "huge"], [b"a" * 1000, None, b"c" * 1000, None])

        brief = store.cache("brief", CacheLimits(max_bytes=3000, lifetime=0.3, timeout=5))
        while await brief.get(["a"]) != [b"1"]:
            brief.put("a", b"1")
            await asyncio.sleep(0.01)
        await eventually(brief, ["a"], [None])


@in_loop
async def test_a_rate_allows_its_burst_and_then_says_how_long_to_wait(url):
    async with store_at(url) as store:
        key = secrets.token_hex()
        waits = [await store.over_rate(key, 2) for _ in range(4)]
        assert waits[:2] == [0, 0]
        assert all(1 <= wait <= 30 for wait in waits[2:])
        assert await store.over_rate(key + "other", 2) == 0


@in_loop
async def test_coordinators_share_what_they_write_and_what_they_evict(redis):
    limits = CacheLimits(max_bytes=2000, lifetime=60, timeout=5)
    async with store_at(redis.url) as one, store_at(redis.url) as two:
        writer, reader = one.cache("shared", limits), two.cache("shared", limits)
        writer.put("a", b"a" * 1000)
        await eventually(reader, ["a"], [b"a" * 1000])
        writer.put("b", b"b" * 1000)
        await eventually(reader, ["a", "b"], [None, b"b" * 1000])

        await one.announce("one:1")
        assert await two.announce("two:2") == ["one:1"]


@pytest.mark.parametrize("url", ["localhost:6379", "http://:hunter2@x", "redis://:hunter2@x:y"])
@in_loop
async def test_a_bad_url_is_explained_without_its_password(url):
    with pytest.raises(StartupError, match="not a Redis URL") as caught:
        async with store_at(url):
            pass
    assert "hunter2" not in str(caught.value)


@in_loop
async def test_a_wrong_password_is_reported_and_the_store_works(caplog):
    with RedisServer(None, "--requirepass", "right") as redis:
        async with store_at(f"redis://:hunter2@127.0.0.1:{redis.port}") as store:
            assert (store.state, await store.over_rate("key", 1)) == ("redis-down", 0)
    (record,) = caplog.records
    assert "password" in record.fields["reason"]
    assert "hunter2" not in record.fields["reason"]
