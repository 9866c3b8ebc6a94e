"""Waiting for a slot, and readers that leave or stall."""

import asyncio
import json
import socket

from coordinator.cluster import queue
from coordinator.cluster.output_queue import MAX_UNREAD_BYTES
from tests.support.cluster import with_cluster
from tests.support.models import chat_body
from tutti_proto import generation_pb2 as pb


def text_of(request):
    return request.chat.messages[-1].content


async def enqueue(cluster, *texts, **options):
    chats, before = [], len(cluster.registry.pool("m").queue)
    for text in texts:
        chats.append(cluster.chat(text, **options))
        await cluster.queued(before + len(chats))
    return chats


async def occupied(cluster):
    worker, chat = await cluster.worker("a", slots=1), cluster.chat("first")
    return worker, chat, await worker.accept()


@with_cluster(queue_limit=2, queue_timeout=0.1)
async def test_past_the_limit_is_429_and_the_rest_are_served_in_order(cluster):
    worker, _, running = await occupied(cluster)
    waiting = await enqueue(cluster, "second", "third")
    refused = await cluster.chat("fourth")
    assert refused.response.status_code == 429
    assert int(refused.response.headers["retry-after"]) >= 1
    assert await cluster.metric("queued_requests") == 2

    await asyncio.sleep(0.6)  # the timeout is for a missing worker, not for a busy one
    worker.finish(running)
    assert [text_of(await worker.answer()) for _ in waiting] == ["second", "third"]
    assert [(await chat).content for chat in waiting] == ["Hi", "Hi"]


@with_cluster()
async def test_the_queue_is_bounded_in_bytes_too(cluster, monkeypatch):
    monkeypatch.setattr(queue, "MAX_BYTES", 15_000)
    await occupied(cluster)
    await enqueue(cluster, "x" * 10_000)
    assert (await cluster.chat("x" * 10_000)).response.status_code == 429
    await enqueue(cluster, "short")


@with_cluster(queue_limit=3, api_keys=("greedy", "modest"), admin_key="admin")
async def test_keys_take_turns_and_the_one_with_most_gives_way(cluster):
    worker, _, running = await occupied(cluster)
    greedy = await enqueue(cluster, "g1", "g2", "g3", key="greedy")
    cluster.chat("m1", key="modest")
    assert (await greedy[-1]).response.status_code == 429
    worker.finish(running)
    assert [text_of(await worker.answer()) for _ in range(3)] == ["m1", "g1", "g2"]


@with_cluster()
async def test_a_client_that_leaves_gives_up_its_place_or_its_slot(cluster):
    worker, chat, running = await occupied(cluster)
    gone, _ = await enqueue(cluster, "gone", "patient")
    gone.task.cancel()
    await cluster.queued(1)
    chat.task.cancel()
    assert await worker.cancels.get() == running.id
    assert text_of(await worker.requests.get()) == "patient"
    assert await cluster.metric("requests_total", outcome="cancelled") == 2


@with_cluster()
async def test_busy_is_no_failure_however_often_it_comes(cluster):
    worker, chat = await cluster.worker("a"), cluster.chat()
    for _ in range(4):
        worker.say(await worker.requests.get(), busy=pb.Busy())
    await worker.answer()
    assert (await chat).nodes == ["a"]
    assert await cluster.metric("failovers_total") == 0


@with_cluster()
async def test_a_worker_that_another_coordinator_keeps_full_is_shared(cluster):
    worker = await cluster.worker("a", slots=2, load={"running": 2})
    cluster.chat("ours")
    assert text_of(await worker.requests.get()) == "ours"
    await enqueue(cluster, "beyond our share")


@with_cluster()
async def test_a_stalled_reader_is_cut_off_and_holds_up_no_one(cluster):
    worker = await cluster.worker("a")
    body = json.dumps(chat_body(stream=True)).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", cluster.coordinator.port)) as stalled:
        stalled.sendall(head.encode() + b"\r\n\r\n" + body)
        request, sent = await worker.accept(), 0
        while worker.cancels.empty():
            worker.say(request, tokens=[1], content="x" * (MAX_UNREAD_BYTES // 8))
            sent += 1
            await asyncio.sleep(0.005)
            assert sent < 2000

        other = cluster.chat()
        await worker.answer()
        assert (await other).content == "Hi"

        reader, writer = await asyncio.open_connection(sock=stalled.dup(), limit=1 << 30)
        ending = (await reader.readuntil(b"\r\n0\r\n\r\n"))[-400:]
        writer.close()
    assert b"slow_reader" in ending
    assert b"[DONE]" not in ending
