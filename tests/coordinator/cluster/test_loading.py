"""Load on request, as the coordinator sees it."""

import asyncio

import pytest

from tests.support.cluster import until, with_cluster
from tests.support.fake_worker import offer
from tutti_proto.cluster_pb2 import (
    OFFER_STATE_ABSENT,
    OFFER_STATE_LOADED,
    OFFER_STATE_LOADING,
    OFFER_STATE_ON_DISK,
)


@with_cluster(queue_timeout=1.1)
async def test_the_roomiest_node_loads_once_and_may_take_its_time(cluster):
    tight = await cluster.node("tight", offers=[offer()], memory_free=1)
    roomy = await cluster.node("roomy", offers=[offer()], memory_free=2)
    chats = [cluster.chat(), cluster.chat()]
    command = await roomy.commands.get()
    assert command.load == "m"
    roomy.state.offers[0].state = OFFER_STATE_LOADING
    roomy.report()
    await asyncio.sleep(1.6)

    roomy.send_result(command)
    worker = await cluster.worker("roomy")
    for _ in chats:
        await worker.answer()
    assert [(await chat).content for chat in chats] == ["Hi", "Hi"]
    assert tight.commands.empty()
    assert roomy.commands.empty()


@with_cluster()
async def test_each_node_is_tried_and_all_reasons_are_given(cluster):
    await cluster.node("small", offers=[offer(fits=False)])
    nodes = [await cluster.node(name, offers=[offer()]) for name in "ba"]
    chat = cluster.chat()
    for node in nodes:
        node.send_result(await node.commands.get(), error=f"{node.state.name}'s file is damaged")
    assert (await chat).response.status_code == 503
    for words in ("a's file is damaged", "b's file is damaged", "On small: it does not fit"):
        assert words in chat.error["message"]


@with_cluster(queue_timeout=3600)
async def test_a_failed_load_does_not_wait_for_a_worker_that_was_unloaded(cluster):
    node, worker = await cluster.node("a", offers=[offer()]), await cluster.worker("a")
    await worker.die()
    await until(lambda: not cluster.registry.loaded())
    chat = cluster.chat()
    node.send_result(await node.commands.get(), error="its file is gone")
    assert (await chat).error["code"] == "model_load_failed"


@with_cluster()
async def test_a_node_whose_models_are_in_use_is_asked_again(cluster):
    node = await cluster.node("a", offers=[offer()])
    cluster.chat()
    node.send_result(await node.commands.get(), error="in use", retry=True)
    assert (await node.commands.get()).load == "m"


@with_cluster()
async def test_a_lost_reply_goes_to_a_node_that_has_the_model_on_disk(cluster):
    spare, worker = await cluster.node("spare", offers=[offer()]), await cluster.worker("a")
    chat = cluster.chat()
    worker.say(await worker.accept(), tokens=[1], content="H")
    await worker.die()
    assert (await spare.commands.get()).load == "m"
    await (await cluster.worker("spare")).answer(content="Hi")
    assert (await chat).content == "Hi"


@with_cluster(queue_timeout=0.2)
async def test_a_request_never_causes_a_download(cluster):
    node = await cluster.node("a", catalog=[offer(state=OFFER_STATE_ABSENT)])
    assert (await cluster.chat()).response.status_code == 404
    assert node.commands.empty()


@with_cluster(queue_timeout=30)
async def test_a_model_in_use_is_preempted_only_when_no_node_has_room(cluster):
    nodes = [await cluster.node(name, offers=[offer()]) for name in "ba"]
    cluster.chat()
    for node in nodes:
        command = await node.commands.get()
        assert not command.preempt
        node.send_result(command, error="in use", retry=True)
    command = await nodes[0].commands.get()
    assert (command.load, command.preempt) == ("m", True)


@pytest.mark.parametrize("state", [OFFER_STATE_LOADED, OFFER_STATE_ON_DISK])
@with_cluster(queue_timeout=0.2)
async def test_requests_wait_out_another_models_turn(cluster, state):
    """Their own model is first drained, and then unloaded."""
    await cluster.node("a", offers=[offer(state=state), offer("next", state=OFFER_STATE_LOADING)])
    chat = cluster.chat()
    await cluster.queued(1)
    await asyncio.sleep(0.8)
    await (await cluster.worker("a")).answer()
    assert (await chat).content == "Hi"
