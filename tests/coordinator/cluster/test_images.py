"""Where requests with images go, and how their replies move."""

import pytest

from coordinator.errors import ApiError
from coordinator.security.caller import LOCAL
from tests.coordinator.cluster.test_routing import FAST, SLOW
from tests.support.cluster import with_cluster
from tests.support.fake_worker import offer
from tutti_proto import generation_pb2 as pb

TEXT_ONLY = {"vocabulary": (1000, {})}
SEEING = TEXT_ONLY | {"vision": True}


def chat_about(data):
    return pb.Chat(messages=[pb.Message(content="What is this?", images=[pb.Image(data=data)])])


def ask_about(cluster, data=b"red"):
    return cluster.coordinator.cluster.submit(pb.Request(model="m", chat=chat_about(data)), LOCAL)


@with_cluster()
async def test_only_workers_that_see_get_images_and_a_moving_reply_takes_its_chat(cluster):
    others = [await cluster.worker("older", load=FAST), await cluster.worker("text", **TEXT_ONLY)]
    first = await cluster.worker("a", load=SLOW, context=2048, **SEEING)
    assert cluster.registry.resolve("m").vision
    stream = ask_about(cluster)
    first.say(await first.accept(), tokens=[1], content="R")
    await first.die()

    second = await cluster.worker("b", **SEEING)
    request = await second.requests.get()
    assert (request.resume.chat, request.resume.generated) == (chat_about(b"red"), [1])
    second.say(request, accepted=pb.Accepted(prompt=range(70)), tokens=[2], content="Red")
    second.finish(request)
    *events, finished = [event async for event in stream]
    assert "".join(getattr(event, "content", "") for event in events) == "Red"
    assert (finished.nodes, finished.usage.prompt_tokens) == (["a", "b"], 3)
    assert all(worker.requests.empty() for worker in others)


@with_cluster(queue_timeout=0.2)
async def test_if_none_sees_an_older_worker_still_gets_no_image(cluster):
    older = await cluster.worker("older")
    with pytest.raises(ApiError, match="cannot see images"):
        await anext(ask_about(cluster))

    text_only = await cluster.worker("text", **TEXT_ONLY)
    ask_about(cluster)
    await text_only.accept()
    await text_only.die()
    resume = (await older.requests.get()).resume  # whose tokens have a note in the image's place
    assert (bool(resume.accepted.prompt), resume.HasField("chat")) == (True, False)


@with_cluster()
async def test_affinity_tells_pictures_apart(cluster):
    worker, cached = await cluster.worker("a", **SEEING), []
    for data in (b"red", b"blue", b"red"):
        stream = ask_about(cluster, data)
        await worker.requests.get()
        cached.append(stream.prefixes.cached.get("a", 0))
    assert cached[:2] == [0, 0]
    assert cached[2] > 1024


@with_cluster()
async def test_a_model_on_disk_sees_if_any_node_offers_it_so(cluster):
    seeing = offer()
    seeing.model.vision, seeing.model.context = True, 512
    await cluster.node("large", offers=[offer()])
    await cluster.node("seeing", offers=[seeing])
    model = cluster.registry.resolve("m")
    assert (model.vision, model.context) == (True, 4096)
