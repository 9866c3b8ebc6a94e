"""Usage by day, key and model, on real coordinators and a real Redis."""

import asyncio
import json
import signal
from datetime import UTC, datetime

from tests.coordinator.store.test_coordinators import store_becomes
from tests.support.accounts import ADMIN, add_key, bearer
from tests.support.cluster import in_loop, open_cluster, until, with_cluster
from tests.support.models import chat_body
from tests.support.processes import RedisServer
from tutti_proto import generation_pb2 as pb


async def report(cluster, **query):
    return await cluster.get("/api/usage", params=query)


async def rows(cluster, **query):
    return [tuple(row.values()) for row in (await report(cluster, **query))["usage"]]


async def chat(cluster, worker, **options):
    """3 prompt tokens and 1 generated."""
    await asyncio.gather(cluster.chat(**options), worker.answer())


def store_day(home, day, key, model, requests):
    row = {"day": day, "key_id": key, "key": key, "model": model, "requests": requests}
    (home / "usage").mkdir(exist_ok=True)
    (home / "usage" / f"{day}.{key}.json").write_text(json.dumps({"version": 1, "rows": [row]}))


@with_cluster(queue_timeout=0.1, **ADMIN)
async def test_tokens_count_however_a_request_ends_and_refusals_do_not(cluster):
    worker, began = await cluster.worker("w"), datetime.now(UTC).date()
    keys = {name: await add_key(cluster, name) for name in ("done", "failed", "left", "twice")}

    done = cluster.chat(key=keys["done"])
    worker.finish(await worker.accept(), completion_tokens=5, cached_tokens=2)
    await done

    failed = cluster.chat(key=keys["failed"])
    request = await worker.accept()
    worker.say(request, tokens=[1, 2], content="Hi")
    worker.say(request, failure=pb.Failure(kind=pb.FAILURE_KIND_INVALID, message="No"))
    assert (await failed).error

    left = cluster.chat(key=keys["left"])
    worker.say(await worker.accept(), tokens=[1, 2, 3], content="Hi")
    await until(lambda: left.content)
    left.task.cancel()
    await worker.cancels.get()

    await asyncio.gather(cluster.chat(key=keys["twice"], n=2), worker.answer(), worker.answer())
    assert (await cluster.chat(model="missing")).response.status_code == 404

    assert await rows(cluster, by="key") == [
        ("done", 1, 3, 2, 5, 8),
        ("failed", 1, 3, 0, 2, 5),
        ("left", 1, 3, 0, 3, 6),
        ("twice", 1, 6, 0, 2, 8),
    ]
    (own,) = (await cluster.get("/api/usage", headers=bearer(keys["done"])))["usage"]
    assert (own["key"], own["model"]) == ("done", "m")
    assert own["day"] in (str(began), str(datetime.now(UTC).date()))


@with_cluster(aliases=(("embedder", "e"),))
async def test_embedding_tokens_count_in_the_metrics_too_and_tokenizing_does_not(cluster):
    async def answer(worker, **update):
        worker.say(await worker.requests.get(), **update)

    embedder, chatter = (
        await cluster.worker("e", model="e", embedding_size=1),
        await cluster.worker("w"),
    )
    await asyncio.gather(
        cluster.http.post("/v1/embeddings", json={"model": "embedder", "input": "Hi"}),
        answer(embedder, embeddings=pb.Embeddings(vectors=[bytes(4)], prompt_tokens=7)),
        cluster.http.post("/v1/messages/count_tokens", json=chat_body()),
        answer(chatter, rendered=pb.Rendered(tokens=[1])),
    )
    assert await rows(cluster, by="key,model") == [("(local)", "e", 1, 7, 0, 0, 7)]
    assert await cluster.metric("prompt_tokens_total", model="e") == 7


@in_loop
async def test_counts_outlast_a_restart_and_a_damaged_file_costs_only_itself(tmp_path):
    for runs in (1, 2):
        async with open_cluster(home=tmp_path) as cluster:
            await chat(cluster, await cluster.worker("w"))
            # Unasked, and before the coordinator stops.
            await until(lambda runs=runs: len(list(tmp_path.glob("usage/*.json"))) == runs)
    (tmp_path / "usage" / "2020-01-01.cut.json").write_text('{"version": 1, "ro')
    async with open_cluster(home=tmp_path) as cluster:
        assert await rows(cluster, by="model") == [("m", 2, 6, 0, 2, 8)]
        assert "2020-01-01.cut.json" in (await report(cluster))["warnings"][0]


@in_loop
async def test_counts_that_cannot_be_saved_are_kept_until_they_can(tmp_path):
    (tmp_path / "usage").touch()
    async with open_cluster(home=tmp_path) as cluster:
        await chat(cluster, await cluster.worker("w"))
        assert await rows(cluster, by="model") == [("m", 1, 3, 0, 1, 4)]
        assert "cannot save" in (await report(cluster))["warnings"][0]
        (tmp_path / "usage").unlink()
        assert not (await report(cluster))["warnings"]
        assert len(list((tmp_path / "usage").iterdir())) == 1


@in_loop
async def test_filters(tmp_path):
    store_day(tmp_path, "2020-01-01", "Alice", "qwen-4b", 1)
    store_day(tmp_path, "2020-01-02", "Alice", "gemma", 2)
    store_day(tmp_path, "2020-01-03", "bob", "qwen-8b", 4)
    async with open_cluster(home=tmp_path) as cluster:
        for query, requests in [
            ({}, [1, 2, 4]),
            ({"since": "2020-01-02"}, [2, 4]),
            ({"since": "2020-01-02", "until": "2020-01-02"}, [2]),
            ({"key": "alice"}, [1, 2]),
            ({"model": ["QWEN*", "other"]}, [1, 4]),
            ({"by": "key"}, [3, 4]),
        ]:
            assert [row[-5] for row in await rows(cluster, **query)] == requests
        for query in (
            {"since": "1/2/20"},
            {"by": "node"},
            {"since": "2020-02-02", "until": "2020-01-01"},
        ):
            assert (await report(cluster, **query))["error"]["param"] == next(iter(query))


@in_loop
async def test_coordinators_are_summed_once_and_refill_a_redis_that_restarted(tmp_path):
    async def sums_to(requests, cluster):
        while sum(row[1] for row in await rows(cluster, by="model")) != requests:
            await asyncio.sleep(0.05)

    store_day(tmp_path, "2020-01-01", "earlier", "m", 10)
    with RedisServer() as redis:
        async with (
            open_cluster(home=tmp_path, redis=redis.url) as one,
            open_cluster(redis=redis.url) as two,
        ):
            here, there = await one.worker("w"), await two.worker("w")
            await chat(one, here)
            await chat(two, there)
            await asyncio.gather(sums_to(12, one), sums_to(12, two))

            redis.signal_all(signal.SIGKILL)
            await store_becomes("redis-down", one, two)
            await chat(two, there)
            assert "Redis is down" in (await report(two))["warnings"][0]
            await sums_to(2, two)
            with RedisServer(redis.port):
                await asyncio.gather(sums_to(13, one), sums_to(13, two))
