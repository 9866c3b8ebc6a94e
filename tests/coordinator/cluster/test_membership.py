"""Who may join, and which names a cluster answers to."""

import pytest
from grpc import StatusCode

from tests.support.cluster import until, with_cluster
from tests.support.fake_worker import offer
from tutti_proto.transport import PROTOCOL_KEY


async def assert_refused(stage, puppet, status, words, caplog):
    code, reason = await puppet.ended
    assert (code, words in reason) == (status, True), reason
    assert (await stage.get("/api/cluster"))["refusals"][0]["reason"] == reason
    assert reason in [getattr(record, "fields", {}).get("reason") for record in caplog.records]


@pytest.mark.parametrize("role", ["node", "worker"])
@with_cluster()
async def test_refusals_are_explained_at_both_ends(stage, role, caplog):
    join = getattr(stage, role)
    old = await join("old", metadata=((PROTOCOL_KEY, "0"),))
    await assert_refused(stage, old, StatusCode.FAILED_PRECONDITION, "version '0'", caplog)
    forged = await join("a\nb")
    await assert_refused(stage, forged, StatusCode.FAILED_PRECONDITION, "printable", caplog)

    first, twin = await join("twin"), await join("twin", instance="another")
    await assert_refused(stage, twin, StatusCode.ALREADY_EXISTS, "another --name", caplog)
    assert not first.ended.done()


@with_cluster()
async def test_one_name_cannot_have_two_vocabularies(stage, caplog):
    await stage.worker("a", vocabulary_hash="one")
    other = await stage.worker("b", vocabulary_hash="two")
    await assert_refused(stage, other, StatusCode.FAILED_PRECONDITION, "vocabulary", caplog)

    await stage.node("b")
    assert (await stage.get("/api/cluster"))["refusals"] == []


@with_cluster()
async def test_a_worker_that_wakes_replaces_its_own_old_stream(stage):
    old, chat = await stage.worker("a"), stage.chat()
    old.say(await old.accept(), tokens=[1], content="H")
    await until(lambda: chat.content)
    await (await stage.worker("a")).answer(content="Hi")
    assert (await chat).content == "Hi"
    assert "connected again" in (await old.ended)[1]


@with_cluster(aliases=(("claude-*", "m"), ("m*", "absent")), queue_timeout=0.2)
async def test_aliases_and_unknown_names(stage):
    worker = await stage.worker("a")
    for name in ("claude-opus-4", "m"):
        chat = stage.chat(model=name)
        assert (await worker.answer()).model == "m"
        assert (await chat).content == "Hi"

    for name in ("mini", "../weights.gguf", "org/repo"):
        chat = await stage.chat(model=name)
        assert chat.response.status_code == 404
        assert "Known models: m." in chat.error["message"]
    assert "weights" not in (await stage.http.get("/metrics")).text


@with_cluster()
async def test_a_request_may_come_before_the_first_node(stage):
    chat = stage.chat()
    await stage.queued(1)
    await (await stage.worker("a")).answer()
    assert (await chat).content == "Hi"


@with_cluster()
async def test_ready_means_that_a_model_can_be_served(stage):
    async def status():
        return (await stage.http.get("/ready")).status_code

    assert (await stage.http.get("/health")).status_code == 200
    assert await status() == 503
    worker = await stage.worker("a")
    assert await status() == 200
    await worker.die()
    await stage.node("small", offers=[offer(fits=False)])
    assert await status() == 503
    await stage.node("large", offers=[offer()])
    assert await status() == 200


@with_cluster()
async def test_a_stopping_coordinator_ends_replies_with_an_error(stage):
    worker, chat = await stage.worker("a"), stage.chat()
    worker.say(await worker.accept(), tokens=[1], content="H")
    await until(lambda: chat.content)
    stage.cluster.abort_all()
    assert ((await chat).error["code"], chat.finish) == ("stopping", None)
