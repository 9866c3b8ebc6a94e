"""The operator's routes, and what the coordinator logs and counts."""

import asyncio
import json
import logging

from tests.support.cluster import until, with_cluster
from tests.support.fake_worker import offer
from tutti_proto.cluster_pb2 import OFFER_STATE_PULLING

KEYS = {"api_keys": ("alice", "bob"), "admin_key": "admin"}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@with_cluster()
async def test_the_overview_has_each_node_with_its_work(cluster):
    pulling = offer("big", state=OFFER_STATE_PULLING, pulled_bytes=1, pull_total_bytes=4)
    await cluster.node("mini", device="Metal", memory_total=8, offers=[offer()], catalog=[pulling])
    await cluster.worker("mini", load={"running": 2, "waiting": 1})
    (node,) = (await cluster.get("/api/cluster"))["nodes"]
    wanted = {"name": "mini", "engine": "fake", "models": ["m"], "running": 2, "waiting": 1}
    assert node.items() >= (wanted | {"device": "Metal", "memory_total": 8}).items()
    assert node["catalog"][0].items() >= {"state": "pulling", "pulled_bytes": 1}.items()


@with_cluster()
async def test_an_offer_has_its_engine_and_its_progress(cluster):
    loading = offer(engine="llamacpp", load_stage="converting", load_fraction=0.4)
    await cluster.node("mini", engine="mlx", offers=[loading, offer("other")])
    (node,) = (await cluster.get("/api/cluster"))["nodes"]
    shown = [(each["engine"], each["load_stage"], each["load_fraction"]) for each in node["offers"]]
    assert shown == [("llamacpp", "converting", 0.4), ("mlx", "", None)]


@with_cluster()
async def test_a_reply_is_counted_and_logged_without_its_text(cluster, caplog):
    caplog.set_level(logging.INFO, "coordinator")
    worker, chat = await cluster.worker("a"), cluster.chat("my private question")
    request = await worker.accept()
    worker.say(request, tokens=[1, 2], content="a private answer")
    worker.finish(
        request, completion_tokens=2, cached_tokens=2, loops=1, malformed=3, call_repairs=2
    )
    await chat

    counts = {
        "first_token_seconds_count": 1,
        "per_token_seconds_count": 1,
        "queue_wait_seconds_count": 1,
        "cache_hits_total": 1,
        "cached_tokens_total": 2,
        "prompt_tokens_total": 3,
        "generated_tokens_total": 2,
        "loops_total": 1,
        "malformed_output_total": 3,
        "call_repairs_total": 2,
        "requests_total": 1,
        "running_requests": 0,
    }
    assert {name: await cluster.metric(name, model="m") for name in counts} == counts
    totals = (await cluster.get("/api/cluster"))["totals"]
    assert (totals["generated_tokens"], totals["first_tokens"]) == (2, 1)

    (logged,) = [record.fields for record in caplog.records if record.message == "request"]
    assert logged["trace_id"] == request.trace_id == chat.response.headers["x-request-id"]
    assert (logged["node"], logged["outcome"], logged["completion_tokens"]) == ("a", "stop", 2)
    assert "private" not in str([vars(record) for record in caplog.records])


@with_cluster(**KEYS)
async def test_a_key_sees_and_cancels_only_its_own_requests(cluster):
    worker, chat = await cluster.worker("a"), cluster.chat("my private question", key="alice")
    request = await worker.accept()
    worker.say(request, tokens=[1], reasoning="a private thought")
    await until(lambda: chat.reasoning)

    (listed,) = (await cluster.get("/api/requests"))["requests"]
    assert (listed["phase"], listed["node"]) == ("reasoning", "a")
    assert "private" not in json.dumps(listed)
    assert await cluster.get("/api/requests", headers=bearer("bob")) == {"requests": []}

    path = f"/api/requests/{chat.response.headers['x-request-id']}/cancel"
    assert (await cluster.http.post(path, headers=bearer("bob"))).status_code == 404
    assert (await cluster.http.post(path, headers=bearer("alice"))).json() == {"cancelled": 1}
    assert await worker.cancels.get() == request.id
    assert ((await chat).error["code"], chat.finish) == ("cancelled", None)


@with_cluster(**KEYS)
async def test_managing_nodes_needs_the_admin_key(cluster):
    node, user = await cluster.node("a", offers=[offer()]), bearer("alice")
    for verb in ("load", "unload", "pull", "drain", "resume"):
        response = await cluster.http.post(
            f"/api/nodes/a/{verb}", json={"model": "m"}, headers=user
        )
        assert response.status_code == 403
    assert node.commands.empty()
    assert (await cluster.http.get("/api/join", headers=user)).status_code == 403
    assert await cluster.get("/api/join") == {"command": f"runner --join {cluster.address}"}


@with_cluster()
async def test_a_command_reaches_the_node_and_returns_its_result(cluster):
    node = await cluster.node("rack/1 é", offers=[offer()], catalog=[offer("big")])

    def send_command(verb, model=None, name="rack%2F1%20%C3%A9"):
        post = cluster.http.post(f"/api/nodes/{name}/{verb}", json={"model": model})
        return asyncio.create_task(post)

    for verb, model, field, value in (
        ("pull", "big", "pull", "big"),
        ("unload", "m", "unload", "m"),
        ("drain", None, "drain", True),
        ("resume", None, "drain", False),
    ):
        posted, command = send_command(verb, model), await node.commands.get()
        assert (command.WhichOneof("command"), getattr(command, field)) == (field, value)
        node.send_result(command)
        assert (await posted).status_code == 200

    posted = send_command("load", "m")
    node.send_result(await node.commands.get(), error="the file is damaged")
    assert ((await posted).status_code, "is damaged" in (await posted).text) == (409, True)

    assert (await send_command("load", "/etc/passwd")).status_code == 404
    assert (await send_command("load", 5)).status_code == 400
    assert (await send_command("drain", name="nobody")).status_code == 404

    posted = send_command("load", "m")
    await node.commands.get()
    await node.die()
    assert "left the cluster" in (await posted).text
