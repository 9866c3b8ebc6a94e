"""Named keys, on real coordinators and a real Redis."""

import asyncio
import json
import random
import signal
from dataclasses import replace

import pytest

from coordinator.errors import StartupError
from coordinator.security import named_keys
from coordinator.security.access import Access
from coordinator.security.key_ring import KeyRing
from coordinator.security.named_keys import NamedKeys
from coordinator.settings import Settings
from coordinator.store import Store, shared
from tests.coordinator.store.test_coordinators import store_becomes
from tests.support.accounts import ADMIN, add_key, bearer, status_of
from tests.support.cluster import in_loop, open_cluster, with_cluster
from tests.support.models import chat_body
from tests.support.processes import RedisServer


async def change(cluster, verb, name, **fields):
    response = await cluster.http.post(f"/api/keys/{verb}", json={"name": name, **fields})
    assert response.status_code == 200, response.text
    return response.json()


async def names(cluster):
    return [key["name"] for key in (await cluster.get("/api/keys"))["keys"]]


@in_loop
async def test_changes_hold_at_once_and_after_a_restart_and_only_hashes_are_stored(tmp_path):
    async with open_cluster(home=tmp_path, **ADMIN) as cluster:
        alice, bob = await add_key(cluster, "alice", per_minute=9), await add_key(cluster, "bob")
        assert await status_of(cluster, alice, bob) == [200, 200]
        await change(cluster, "revoke", " BOB ")
        assert await status_of(cluster, alice, bob) == [200, 401]
        listing = (await cluster.http.get("/api/keys")).text
    stored = (tmp_path / "keys.json").read_text()
    assert not any(key in stored + listing for key in (alice, bob))
    assert (json.loads(stored)["version"], (tmp_path / "keys.json").stat().st_mode & 0o77) == (1, 0)
    async with open_cluster(home=tmp_path, **ADMIN) as cluster:
        assert await status_of(cluster, alice, bob) == [200, 401]
        assert (await cluster.http.get("/api/keys")).text == listing


@with_cluster(**ADMIN)
async def test_a_replacement_keeps_stored_responses_and_a_later_key_of_the_name_has_none(cluster):
    worker, first = await cluster.worker("w"), await add_key(cluster, "alice", models=["m"])
    asked = cluster.http.post("/v1/responses", json={"input": "Hi"}, headers=bearer(first))
    response, _ = await asyncio.gather(asked, worker.answer())
    path = f"/v1/responses/{response.json()['id']}"

    second = await change(cluster, "replace", "alice")
    assert second["models"] == ["m"]
    assert await status_of(cluster, first, second["key"], path=path) == [401, 200]

    await change(cluster, "revoke", "alice")
    later = await add_key(cluster, "alice")
    assert await status_of(cluster, second["key"], later, path=path) == [401, 404]
    assert (await cluster.get("/api/usage", headers=bearer(later)))["usage"] == []
    (row,) = (await cluster.get("/api/usage"))["usage"]
    assert row["key"].startswith("alice (revoked 20")


@with_cluster(**ADMIN, aliases=(("fast", "m"), ("m-*", "big")))
async def test_a_list_of_models_binds_every_route_after_aliases(cluster):
    worker, _ = await cluster.worker("w"), await cluster.worker("x", model="big")
    key = await add_key(cluster, "alice", models=["M*"])
    for model in ("big", "m-alias"):
        for path, body in {
            "/v1/chat/completions": chat_body(),
            "/v1/completions": {"prompt": "Hi"},
            "/v1/embeddings": {"input": "Hi"},
            "/v1/responses": {"input": "Hi"},
            "/v1/messages": chat_body(max_tokens=5),
            "/v1/messages/count_tokens": chat_body(),
            "/api/chat": chat_body(),
            "/api/generate": {},
            "/api/show": {},
        }.items():
            reply = await cluster.http.post(path, json=body | {"model": model}, headers=bearer(key))
            assert (path, reply.status_code) == (path, 403)
    chat = cluster.chat(model="fast", key=key)
    await worker.answer()
    assert (await chat).content == "Hi"

    edited = await change(cluster, "edit", "alice", models=["m-alias", "later"])
    assert (edited["models"], len(edited["warnings"])) == (["big", "later"], 2)
    assert (await cluster.chat(key=key)).response.status_code == 403


@with_cluster(**ADMIN)
async def test_a_rate_binds_inference_but_not_cancelling_and_can_be_lifted(cluster):
    worker, key = await cluster.worker("w"), await add_key(cluster, "robot", per_minute=1)
    running = cluster.chat(key=key)
    request = await worker.accept()
    for path in ("/v1/chat/completions", "/api/dashboard/chat"):
        assert (await cluster.http.post(path, json={}, headers=bearer(key))).status_code == 429
    cancel = await cluster.http.post(
        f"/api/requests/{request.trace_id}/cancel", headers=bearer(key)
    )
    assert cancel.status_code == 200
    assert (await running).error["code"] == "cancelled"

    await change(cluster, "edit", "robot", per_minute=None, reasoning_field="reasoning")
    asked = cluster.http.post("/v1/chat/completions", json=chat_body(), headers=bearer(key))
    response, _ = await asyncio.gather(asked, worker.answer(reasoning="Hm", content="Hi"))
    assert response.json()["choices"][0]["message"]["reasoning"] == "Hm"


@with_cluster(**ADMIN)
async def test_bad_requests_change_nothing(cluster):
    key = await add_key(cluster, "Zoé")
    for path, body, status, mentions in [
        ("", {"name": "zoe\u0301 "}, 409, "replace"),
        ("", {"name": " "}, 400, "printable"),
        ("", {"name": "a\nb"}, 400, "printable"),
        ("", {"name": "a" * 65}, 400, "64"),
        ("", {"name": "(admin)"}, 400, "`(`"),
        ("", {"name": "a", "per_minute": 0}, 400, "per_minute"),
        ("", {"name": "a", "rate": 5}, 400, "rate"),
        ("", {"name": "a", "models": [""]}, 400, "models"),
        ("", {"name": "a", "reasoning_field": "thinking"}, 400, "reasoning_content"),
        ("/revoke", {"name": "zoe"}, 404, "runner keys list"),
        ("/revoke", {"name": "(admin)"}, 400, "--admin-key"),
        ("/replace", {"name": "zoe"}, 404, "runner keys list"),
    ]:
        response = await cluster.http.post(f"/api/keys{path}", json=body)
        assert response.status_code == status, body
        assert mentions in response.json()["error"]["message"]
    for path in ("", "/edit", "/replace", "/revoke"):
        refused = await cluster.http.post(
            f"/api/keys{path}", json={"name": "Zoé"}, headers=bearer(key)
        )
        assert refused.status_code == 403
    assert await status_of(cluster, key, path="/api/keys") == [403]
    assert await names(cluster) == ["Zoé"]


@in_loop
async def test_the_first_key_closes_a_keyless_server_for_good_and_leaves_an_admin(tmp_path):
    async with open_cluster(home=tmp_path) as cluster:
        worker = await cluster.worker("w")
        asked = cluster.http.post("/v1/responses", json={"input": "Hi"})
        earlier = f"/v1/responses/{(await asyncio.gather(asked, worker.answer()))[0].json()['id']}"
        added = (await cluster.http.post("/api/keys", json={"name": "alice"})).json()
        keys = ("placeholder", added["key"], added["admin_key"])
        assert await status_of(cluster, *keys, path=earlier) == [401, 404, 200]
        cluster.http.headers.update(bearer(added["admin_key"]))
        await change(cluster, "revoke", "alice")
        assert await status_of(cluster, *keys) == [401, 401, 200]
    async with open_cluster(home=tmp_path) as cluster:
        assert await status_of(cluster, *keys) == [401, 401, 200]


@in_loop
async def test_a_reload_swaps_keys_or_changes_nothing_and_never_opens_the_server(tmp_path):
    settings = Settings(tmp_path, api_keys=("old",))
    ring = KeyRing(Access.of(settings), Store(), 1)
    await ring.configure(replace(settings, api_keys=("new:5",)))
    with pytest.raises(StartupError, match="without spaces"):
        await ring.configure(replace(settings, api_keys=("two words",)))
    assert (await ring.identify([b"new"], None)).per_minute == 5
    with pytest.raises(Exception, match="wrong") as refusal:
        await ring.identify([b"old"], None)
    assert "runner keys" not in str(refusal.value)
    await ring.configure(replace(settings, api_keys=()))
    with pytest.raises(Exception, match=r"needed.*runner keys"):
        await ring.identify([], None)


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "damaged"), ('{"version": 1, "keys": [{}]}', "damaged"), ('{"version": 2}', "upgrade")],
)
def test_a_file_that_cannot_be_read_stops_the_start(tmp_path, content, message):
    (tmp_path / "keys.json").write_text(content)
    with pytest.raises(StartupError, match=message):
        NamedKeys(tmp_path, Store())


@with_cluster(**ADMIN)
async def test_a_key_that_cannot_be_saved_is_not_added(cluster):
    (cluster.coordinator.access.settings.home / "keys.json").mkdir()
    assert (await cluster.http.post("/api/keys", json={"name": "a"})).status_code == 503
    assert await names(cluster) == []


@in_loop
async def test_coordinators_with_one_home_keep_each_others_keys(tmp_path):
    one, two = NamedKeys(tmp_path, Store()), NamedKeys(tmp_path, Store())
    await asyncio.gather(one.add("alice"), two.add("bob"))
    assert {key.name for key in NamedKeys(tmp_path, Store()).active} == {"alice", "bob"}


def test_copies_merge_in_any_order_and_a_revocation_wins():
    chance = random.Random(1)
    for _ in range(200):
        copies = [
            named_keys.NamedKey(
                chance.choice("ab"),
                "n",
                chance.choice("01") * 64,
                1,
                *chance.choices([0, 2, 3], k=3),
            )
            for _ in range(6)
        ]
        merged = named_keys._merged(copies)
        chance.shuffle(copies)
        halves = [*named_keys._merged(copies[:3]).values(), *copies[3:]]
        assert named_keys._merged(halves) == merged
        assert all(merged[copy.id].revoked for copy in copies if copy.revoked)


@in_loop
async def test_changes_reach_all_coordinators_and_outlast_redis(monkeypatch):
    monkeypatch.setattr(shared, "_SHORT_TIMEOUT", 5)  # a loaded machine is not a slow Redis
    with RedisServer() as redis:
        settings = {"redis": redis.url, **ADMIN}
        async with open_cluster(**settings) as one, open_cluster(**settings) as two:
            alice, bob, eve = [await add_key(one, name) for name in ("alice", "bob", "eve")]
            assert await status_of(two, alice, bob, eve) == [200, 200, 200]
            await change(two, "revoke", "eve")
            assert await status_of(one, eve) == [401]

            redis.signal_all(signal.SIGKILL)
            await store_becomes("redis-down", one, two)
            assert "Redis is down" in (await change(one, "revoke", "bob"))["warnings"][0]
            replaced = (await change(two, "replace", "bob"))["key"]
            assert await status_of(one, alice, bob, eve) == [200, 401, 401]

            with RedisServer(redis.port):
                await store_becomes("redis", one, two)
                assert await names(one) == await names(two) == ["alice"]
                async with open_cluster(**settings) as new:
                    assert await status_of(new, alice, bob, replaced, eve) == [200, 401, 401, 401]
