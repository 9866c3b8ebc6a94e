"""Requests share a stream and a worker, and must not hurt or spy on each other."""

import asyncio
import gc
import json

import pytest

from coordinator.cluster import cluster as cluster_module
from coordinator.cluster import members, watchdog
from coordinator.errors import ApiError
from coordinator.security.caller import LOCAL
from tests.coordinator.cluster.test_reasoning import calls_after, follow_up, restored
from tests.coordinator.cluster.test_routing import conversation, taker
from tests.support.cluster import until, with_cluster
from tests.support.models import chat_body
from tutti_proto import generation_pb2 as pb
from tutti_proto.transport import BATCH_BYTES

KEYS = {"api_keys": ("alice", "bob"), "admin_key": "admin"}


async def assert_finishes(worker, request, chat):
    worker.say(request, tokens=[1], content="Hi")
    worker.finish(request)
    assert ((await chat).content, chat.nodes) == ("Hi", [worker.name])


@with_cluster()
async def test_a_request_over_the_limit_gets_413_and_never_reaches_a_worker(cluster):
    worker, bystander = await cluster.worker("a"), cluster.chat()
    request = await worker.accept()
    huge = pb.Request(model="m", raw={"text": "x" * cluster_module.MAX_REQUEST_BYTES})
    with pytest.raises(ApiError, match="over 64 MiB") as raised:
        await cluster.coordinator.cluster.ask(huge, LOCAL)
    assert raised.value.status == 413
    await assert_finishes(worker, request, bystander)
    assert worker.requests.empty()


@with_cluster()
async def test_a_resumed_reply_that_has_outgrown_a_message_fails_alone(cluster, monkeypatch):
    monkeypatch.setattr(members, "MAX_ITEM_BYTES", 5000)
    first, grown = await cluster.worker("a"), cluster.chat()
    first.say(await first.accept(), tokens=range(3000), content="H")
    bystander = cluster.chat()
    await first.requests.get()
    await first.die()
    second = await cluster.worker("b")
    await assert_finishes(second, await second.accept(), bystander)
    assert (await grown).error["code"] == "request_too_large"


@with_cluster()
async def test_requests_that_leave_together_are_sent_in_bounded_messages(cluster):
    chats = [cluster.chat("x" * size) for size in [BATCH_BYTES // 3] * 7 + [2 * BATCH_BYTES, 1]]
    await cluster.queued(len(chats))
    worker = await cluster.worker("a", slots=len(chats))
    await until(lambda: worker.requests.qsize() == len(chats))
    assert all(len(m.requests) == 1 or m.ByteSize() < BATCH_BYTES for m in worker.commands)
    assert len(worker.commands) < len(chats)


@with_cluster()
async def test_a_slow_large_answer_does_not_look_like_a_lost_worker(cluster, monkeypatch):
    worker = await cluster.worker("a")
    prompt = asyncio.create_task(cluster.http.post("/apply-template", json=chat_body()))
    request = await worker.requests.get()
    monkeypatch.setattr(watchdog, "SILENCE_SECONDS", 0.3)
    worker.sends_heartbeats = False
    await until(lambda: cluster.registry.workers_on("a")[0].silent_seconds > 0.7)
    worker.say(request, rendered=pb.Rendered(text="P"))
    assert (await prompt).json() == {"prompt": "P"}
    assert "no heartbeat" in (await worker.ended)[1]


@with_cluster()
async def test_a_long_history_is_restored_and_routed_like_a_short_one(cluster):
    worker = await cluster.worker("a")
    messages = follow_up(await calls_after(cluster, worker)) + conversation(*["Go on"] * 601)
    assert await restored(cluster, worker, messages) == "First é. Second."
    others = [await cluster.worker(name) for name in "bcdefg"]
    cluster.chat(messages=messages + conversation("", "Hi", "More")[1:])
    assert await taker(worker, *others) is worker


@pytest.fixture
def no_collections():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def held_bytes():
    """Of the requests and raw bodies that are still in memory, in a cycle or not."""
    found = {id(each): each for each in gc.get_referents(*gc.get_objects())}.values()
    messages = [each.ByteSize() for each in found if isinstance(each, pb.Request)]
    return sum(messages) + sum(len(e) for e in found if type(e) is bytes and b"The tide" in e)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {}),
        ("/v1/chat/completions", {"stream": True, "n": 2}),
        ("/v1/messages", {"max_tokens": 1}),
        ("/v1/messages/count_tokens", {}),
        ("/v1/responses", {}),
        ("/v1/responses/input_tokens", {}),
        ("/api/chat", {}),
    ],
)
@with_cluster()
async def test_a_refused_request_is_freed_at_once(cluster, no_collections, path, fields):
    """Collections go by the count of objects, so large ones in a cycle would pile up."""

    async def body():  # generated, so that the client keeps no copy
        name = "input" if "responses" in path else "messages"
        messages = [{"role": "user", "content": "The tide turns. " * 20_000}]
        yield json.dumps({"model": "m", name: messages, **fields}).encode()

    worker = await cluster.worker("a")
    before = held_bytes()
    response = asyncio.create_task(cluster.http.post(path, content=body()))
    for _ in range(fields.get("n", 1)):
        failure = pb.Failure(kind=pb.FAILURE_KIND_TOO_LONG, message="prompt is too long")
        worker.say(await worker.requests.get(), failure=failure)
    assert (await response).status_code == 400
    await cluster.get("/health")
    assert held_bytes() - before < 100_000


async def salts_and_cached(cluster):
    """For one prompt from three keys in turn: its salt, and whether it is routed as cached."""
    worker, seen = await cluster.worker("a"), []
    for key in ("alice", "alice", "bob"):
        chat, request = cluster.chat(key=key), await worker.accept()
        (state,) = cluster.dispatcher.requests.values()
        seen.append((request.cache_salt, bool(state.prefixes.cached)))
        await assert_finishes(worker, request, chat)
    await cluster.node("new", honors_cache_salt=True)
    await cluster.node("old")
    return (*zip(*seen, strict=True), await cluster.get("/api/cluster"))


@with_cluster(**KEYS)
async def test_each_key_has_its_own_salt_and_a_node_that_ignores_it_is_named(cluster):
    salts, cached, view = await salts_and_cached(cluster)
    assert salts[0] == salts[1] != salts[2]
    assert "alice" not in salts[0]
    assert cached == (False, True, False)
    assert [warning.split()[:2] for warning in view["warnings"]] == [["old", "ignores"]]
    assert [node["honors_cache_salt"] for node in view["nodes"][1:]] == [True, False]


@with_cluster(**KEYS, share_cache=True)
async def test_a_team_can_share_its_cache(cluster):
    salts, cached, view = await salts_and_cached(cluster)
    assert (salts, cached, view["warnings"]) == (("", "", ""), (False, True, True), [])
