"""Load on request, as the coordinator sees it."""

import asyncio

from tests.support.cluster import with_cluster
from tests.support.fake_worker import offer
from tutti_proto.cluster_pb2 import OFFER_STATE_ABSENT, OFFER_STATE_LOADING


@with_cluster(queue_timeout=0.5)
async def test_the_roomiest_node_loads_once_and_may_take_its_time(stage):
    tight = await stage.node("tight", offers=[offer()], memory_free=1)
    roomy = await stage.node("roomy", offers=[offer()], memory_free=2)
    chats = [stage.chat(), stage.chat()]
    order = await roomy.commands.get()
    assert order.load == "m"
    roomy.state.offers[0].state = OFFER_STATE_LOADING
    roomy.report()
    await asyncio.sleep(1)

    roomy.settle(order)
    worker = await stage.worker("roomy")
    for _ in chats:
        await worker.answer()
    assert [(await chat).content for chat in chats] == ["Hi", "Hi"]
    assert tight.commands.empty()
    assert roomy.commands.empty()


@with_cluster()
async def test_each_node_is_tried_and_all_reasons_are_given(stage):
    await stage.node("small", offers=[offer(fits=False)])
    nodes = [await stage.node(name, offers=[offer()]) for name in "ba"]
    chat = stage.chat()
    for node in nodes:
        node.settle(await node.commands.get(), error=f"{node.state.name}'s file is damaged")
    assert (await chat).response.status_code == 503
    for words in ("a's file is damaged", "b's file is damaged", "On small: it does not fit"):
        assert words in chat.error["message"]


@with_cluster()
async def test_a_node_whose_models_are_in_use_is_asked_again(stage):
    node = await stage.node("a", offers=[offer()])
    stage.chat()
    node.settle(await node.commands.get(), error="in use", retry=True)
    assert (await node.commands.get()).load == "m"


@with_cluster()
async def test_a_lost_reply_goes_to_a_node_that_has_the_model_on_disk(stage):
    spare, worker = await stage.node("spare", offers=[offer()]), await stage.worker("a")
    chat = stage.chat()
    worker.say(await worker.accept(), tokens=[1], content="H")
    await worker.die()
    assert (await spare.commands.get()).load == "m"
    await (await stage.worker("spare")).answer(content="Hi")
    assert (await chat).content == "Hi"


@with_cluster(queue_timeout=0.2)
async def test_a_request_never_causes_a_download(stage):
    node = await stage.node("a", catalog=[offer(state=OFFER_STATE_ABSENT)])
    assert (await stage.chat()).response.status_code == 404
    assert node.commands.empty()
