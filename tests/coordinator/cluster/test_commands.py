"""Loading, unloading and pulling a model wherever in the cluster."""

import asyncio

import pytest

from coordinator.cluster.commands import load_model, pull_model, unload_model
from coordinator.errors import ApiError
from coordinator.security.caller import Caller
from tests.support.cluster import with_cluster
from tests.support.fake_worker import offer
from tutti_proto.cluster_pb2 import OFFER_STATE_ABSENT, OFFER_STATE_LOADED


@with_cluster()
async def test_a_failed_load_names_paths_only_to_an_admin(cluster):
    node = await cluster.node("a", offers=[offer()])
    for admin in (True, False):
        caller = Caller("key", admin=admin)
        loading = asyncio.create_task(load_model(cluster.registry, "m", None, caller, 60))
        node.send_result(await node.commands.get(), error="cannot read /My Models/secret.gguf")
        with pytest.raises(ApiError, match="On a: ") as raised:
            await loading
        assert ("secret" in raised.value.message) == admin


@with_cluster()
async def test_an_unload_reaches_each_node_that_has_it_loaded(cluster):
    nodes = [await cluster.node(name, offers=[offer(state=OFFER_STATE_LOADED)]) for name in "ab"]
    idle = await cluster.node("c", offers=[offer()])
    unloading = asyncio.create_task(unload_model(cluster.registry, "m"))
    for node in nodes:
        node.send_result(command := await node.commands.get())
        assert command.unload == "m"
    await unloading
    assert idle.commands.empty()


@with_cluster()
async def test_a_model_that_finishes_its_replies_shows_as_unloading(cluster):
    await cluster.node("a", offers=[offer(state=OFFER_STATE_LOADED, unloading=True)])
    await cluster.worker("a", load={"draining": True, "running": 1})
    (node,) = (await cluster.get("/api/cluster"))["nodes"]
    assert node["offers"][0]["state"] == node["workers"][0]["state"] == "unloading"


@with_cluster()
async def test_a_pull_goes_to_one_node_where_the_model_fits(cluster):
    def cards(fits):
        absent = {"state": OFFER_STATE_ABSENT, "error": "the disk is full"}
        return [offer("big", fits=fits, **absent), offer("huge", fits=False, **absent)]

    small = await cluster.node("small", offers=[offer()], catalog=cards(False), memory_free=9)
    large = await cluster.node("large", catalog=cards(True))
    assert [each async for each in pull_model(cluster.registry, "m")] == []
    for name, words in (("huge", "fits no node"), ("owner/repo", "Cards: big, huge")):
        with pytest.raises(ApiError, match=words):
            pull_model(cluster.registry, name)
    first = asyncio.ensure_future(anext(pull_model(cluster.registry, "big:latest")))
    large.send_result(await large.commands.get())
    with pytest.raises(ApiError, match="On large: the disk is full"):
        await first
    assert small.commands.empty()
