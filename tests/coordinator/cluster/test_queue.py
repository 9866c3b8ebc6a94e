"""Waiting for a slot, and readers that leave or stall."""

import asyncio
import json
import socket

from coordinator.cluster import queue
from coordinator.cluster.mailbox import MAX_UNREAD_BYTES
from tests.support.cluster import with_cluster
from tests.support.models import chat_body
from tutti_proto import generation_pb2 as pb


def text_of(request):
    return request.chat.messages[-1].content


async def line_up(stage, *texts, **options):
    chats, before = [], len(stage.cluster.registry.pool("m").queue)
    for text in texts:
        chats.append(stage.chat(text, **options))
        await stage.queued(before + len(chats))
    return chats


async def occupied(stage):
    worker, chat = await stage.worker("a", slots=1), stage.chat("first")
    return worker, chat, await worker.accept()


@with_cluster(queue_limit=2, queue_timeout=0.1)
async def test_past_the_limit_is_429_and_the_rest_are_served_in_order(stage):
    worker, _, running = await occupied(stage)
    waiting = await line_up(stage, "second", "third")
    refused = await stage.chat("fourth")
    assert refused.response.status_code == 429
    assert int(refused.response.headers["retry-after"]) >= 1
    assert await stage.metric("queued_requests") == 2

    await asyncio.sleep(0.6)  # the timeout is for a missing worker, not for a busy one
    worker.finish(running)
    assert [text_of(await worker.answer()) for _ in waiting] == ["second", "third"]
    assert [(await chat).content for chat in waiting] == ["Hi", "Hi"]


@with_cluster()
async def test_the_queue_is_bounded_in_bytes_too(stage, monkeypatch):
    monkeypatch.setattr(queue, "MAX_BYTES", 15_000)
    await occupied(stage)
    await line_up(stage, "x" * 10_000)
    assert (await stage.chat("x" * 10_000)).response.status_code == 429
    await line_up(stage, "short")


@with_cluster(queue_limit=3, api_keys=("greedy", "modest"), admin_key="admin")
async def test_keys_take_turns_and_the_one_with_most_gives_way(stage):
    worker, _, running = await occupied(stage)
    greedy = await line_up(stage, "g1", "g2", "g3", key="greedy")
    stage.chat("m1", key="modest")
    assert (await greedy[-1]).response.status_code == 429
    worker.finish(running)
    assert [text_of(await worker.answer()) for _ in range(3)] == ["m1", "g1", "g2"]


@with_cluster()
async def test_a_client_that_leaves_gives_up_its_place_or_its_slot(stage):
    worker, chat, running = await occupied(stage)
    gone, _ = await line_up(stage, "gone", "patient")
    gone.task.cancel()
    await stage.queued(1)
    chat.task.cancel()
    assert await worker.cancels.get() == running.id
    assert text_of(await worker.requests.get()) == "patient"
    assert await stage.metric("requests_total", outcome="cancelled") == 2


@with_cluster()
async def test_busy_is_no_failure_however_often_it_comes(stage):
    worker, chat = await stage.worker("a"), stage.chat()
    for _ in range(4):
        worker.say(await worker.requests.get(), busy=pb.Busy())
    await worker.answer()
    assert (await chat).nodes == ["a"]
    assert await stage.metric("failovers_total") == 0


@with_cluster()
async def test_a_worker_that_another_coordinator_keeps_full_is_shared(stage):
    worker = await stage.worker("a", slots=2, load={"running": 2})
    stage.chat("ours")
    assert text_of(await worker.requests.get()) == "ours"
    await line_up(stage, "beyond our share")


@with_cluster()
async def test_a_stalled_reader_is_cut_off_and_holds_up_no_one(stage):
    worker = await stage.worker("a")
    body = json.dumps(chat_body(stream=True)).encode()
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", stage.coordinator.port)) as stalled:
        stalled.sendall(head.encode() + b"\r\n\r\n" + body)
        request, sent = await worker.accept(), 0
        while worker.cancels.empty():
            worker.say(request, tokens=[1], content="x" * (MAX_UNREAD_BYTES // 8))
            sent += 1
            await asyncio.sleep(0.005)
            assert sent < 2000

        other = stage.chat()
        await worker.answer()
        assert (await other).content == "Hi"

        reader, writer = await asyncio.open_connection(sock=stalled.dup(), limit=1 << 30)
        ending = (await reader.readuntil(b"\r\n0\r\n\r\n"))[-400:]
        writer.close()
    assert b"slow_reader" in ending
    assert b"[DONE]" not in ending
