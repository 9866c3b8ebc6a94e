"""Who may join, and which names a cluster answers to."""

import pytest
from grpc import StatusCode

from tests.support.cluster import until, with_cluster
from tests.support.fake_worker import offer
from tutti_proto.transport import PROTOCOL_KEY


async def assert_refused(cluster, fake, status, words, caplog):
    code, reason = await fake.ended
    assert (code, words in reason) == (status, True), reason
    assert (await cluster.get("/api/cluster"))["refusals"][0]["reason"] == reason
    assert reason in [getattr(record, "fields", {}).get("reason") for record in caplog.records]


@pytest.mark.parametrize("role", ["node", "worker"])
@with_cluster()
async def test_refusals_are_explained_at_both_ends(cluster, role, caplog):
    join = getattr(cluster, role)
    old = await join("old", metadata=((PROTOCOL_KEY, "0"),))
    await assert_refused(cluster, old, StatusCode.FAILED_PRECONDITION, "version '0'", caplog)
    forged = await join("a\nb")
    await assert_refused(cluster, forged, StatusCode.FAILED_PRECONDITION, "printable", caplog)

    first, twin = await join("twin"), await join("twin", instance="another")
    await assert_refused(cluster, twin, StatusCode.ALREADY_EXISTS, "another --name", caplog)
    assert not first.ended.done()


@with_cluster()
async def test_one_name_cannot_have_two_vocabularies(cluster, caplog):
    await cluster.worker("a", vocabulary_hash="one")
    other = await cluster.worker("b", vocabulary_hash="two")
    await assert_refused(cluster, other, StatusCode.FAILED_PRECONDITION, "vocabulary", caplog)

    await cluster.node("b")
    assert (await cluster.get("/api/cluster"))["refusals"] == []


@with_cluster()
async def test_a_worker_that_wakes_replaces_its_own_old_stream(cluster):
    old, chat = await cluster.worker("a"), cluster.chat()
    old.say(await old.accept(), tokens=[1], content="H")
    await until(lambda: chat.content)
    await (await cluster.worker("a")).answer(content="Hi")
    assert (await chat).content == "Hi"
    assert "connected again" in (await old.ended)[1]


@with_cluster(aliases=(("claude-*", "m"), ("m*", "absent")), queue_timeout=0.2)
async def test_aliases_and_unknown_names(cluster):
    worker = await cluster.worker("a")
    for name in ("claude-opus-4", "m"):
        chat = cluster.chat(model=name)
        assert (await worker.answer()).model == "m"
        assert (await chat).content == "Hi"

    for name in ("mini", "../weights.gguf", "org/repo"):
        chat = await cluster.chat(model=name)
        assert chat.response.status_code == 404
        assert "Known models: m." in chat.error["message"]
    assert "weights" not in (await cluster.http.get("/metrics")).text


@pytest.mark.parametrize(("asked", "served"), [("m", "m"), ("M", "m"), ("m", "M:latest")])
@with_cluster()
async def test_a_request_may_come_before_the_first_node(cluster, asked, served):
    chat = cluster.chat(model=asked)
    await cluster.queued(1, asked)
    assert (await (await cluster.worker("a", model=served)).answer()).model == served
    assert (await chat).content == "Hi"


@with_cluster()
async def test_ready_means_that_a_model_can_be_served(cluster):
    async def status():
        return (await cluster.http.get("/ready")).status_code

    assert (await cluster.http.get("/health")).status_code == 200
    assert await status() == 503
    worker = await cluster.worker("a")
    assert await status() == 200
    await worker.die()
    await cluster.node("small", offers=[offer(fits=False)])
    assert await status() == 503
    await cluster.node("large", offers=[offer()])
    assert await status() == 200


@with_cluster()
async def test_only_the_first_load_is_not_ready(cluster):
    await cluster.node("a", offers=[offer(state="OFFER_STATE_LOADING")])
    assert (await cluster.http.get("/ready")).status_code == 503
    worker = await cluster.worker("a")
    assert (await cluster.http.get("/ready")).status_code == 200
    await worker.die()
    assert (await cluster.http.get("/ready")).status_code == 200


@with_cluster()
async def test_a_stopping_coordinator_ends_replies_with_an_error(cluster):
    worker, chat = await cluster.worker("a"), cluster.chat()
    worker.say(await worker.accept(), tokens=[1], content="H")
    await until(lambda: chat.content)
    cluster.coordinator.cluster.abort_all()
    assert ((await chat).error["code"], chat.finish) == ("stopping", None)
