"""What the relay does when a worker is lost, with workers that a test plays."""

import asyncio

import pytest

from coordinator.cluster import ticket, watchdog
from tests.support.cluster import until, with_cluster
from tests.support.fake_worker import PROMPT
from tests.support.models import chat_body
from tutti_proto import generation_pb2 as pb

CALL = pb.ToolCall(name="look", arguments='{"at": 1}')
TOOLS = [{"type": "function", "function": {"name": "look"}}]


async def begun(stage, name="a", **output):
    """A chat of which `name` has given three tokens."""
    worker, chat = await stage.worker(name), stage.chat(tools=TOOLS)
    request = await worker.accept()
    worker.say(request, tokens=[1, 2, 3], **output or {"reasoning": "Hm.", "content": "Café"})
    await until(lambda: chat.content or chat.calls)
    return worker, chat, request


@with_cluster()
async def test_the_next_worker_gets_the_tokens_and_the_client_only_what_is_new(stage):
    first, chat, _ = await begun(stage)
    second = await stage.worker("b")
    await first.die()

    request = await second.accept()
    assert (request.resume.accepted.prompt, request.resume.generated) == (PROMPT, [1, 2, 3])
    assert request.resume.accepted.sampling.seed == 5
    assert [tool.name for tool in request.tools] == ["look"]
    second.say(request, reasoning="Hm.", content="Ca")
    second.say(request, tokens=[4], content="fé noir")
    second.finish(request, completion_tokens=4, cached_tokens=5)

    await chat
    assert (chat.reasoning, chat.content, chat.finish) == ("Hm.", "Café noir", "stop")
    assert (chat.response.headers["x-tutti-node"], chat.nodes) == ("a", ["a", "b"])
    assert (chat.usage["prompt_tokens"], chat.usage["completion_tokens"]) == (3, 4)
    assert chat.usage["prompt_tokens_details"]["cached_tokens"] == 3
    assert await stage.metric("failovers_total", cause="lost") == 1
    assert await stage.metric("generated_tokens_total") == 4


@with_cluster()
async def test_a_delivered_call_is_not_delivered_again(stage):
    first, chat, _ = await begun(stage, calls=[CALL])
    await first.die()
    await (await stage.worker("b")).answer(calls=[CALL, CALL])

    calls = (await chat).calls
    assert [call["index"] for call in calls] == [0, 1]
    assert calls[0]["id"] != calls[1]["id"]


@pytest.mark.parametrize(
    "replay",
    [{"reasoning": "Hm.", "content": "Cafe"}, {"reasoning": "Hm."}, {"content": "Café noir"}],
    ids=["altered", "short", "without its reasoning"],
)
@with_cluster()
async def test_a_replay_that_differs_is_an_error_and_no_finish(stage, replay):
    first, chat, _ = await begun(stage)
    await first.die()
    await (await stage.worker("b")).answer(**replay)

    await chat
    assert chat.error["code"] == "failover_mismatch"
    assert (chat.content, chat.finish, chat.done) == ("Café", None, False)


@with_cluster(keep_alive=0.02)
async def test_a_reply_waits_with_keep_alives_for_a_worker_of_its_vocabulary(stage):
    first, chat, _ = await begun(stage)
    await first.die()
    stranger = await stage.worker("other", vocabulary_hash="other")
    seen = chat.keep_alives
    await until(lambda: chat.keep_alives > seen + 2)
    assert stranger.requests.empty()
    assert (await stage.get("/api/requests"))["requests"][0]["phase"] == "moving"

    await stranger.die()
    await (await stage.worker("b")).answer(reasoning="Hm.", content="Café!")
    assert (await chat).content == "Café!"


@with_cluster(queue_timeout=0.3)
async def test_no_worker_in_time_is_an_error(stage):
    first, chat, _ = await begun(stage)
    await first.die()
    assert (await chat).error["code"] == "no_worker"
    assert chat.finish is None

    later = await stage.chat()
    assert later.response.status_code == 503
    assert later.response.headers["retry-after"]


@with_cluster()
async def test_a_fatal_request_takes_down_neither_every_worker_nor_its_neighbour(stage):
    fatal = stage.chat("fatal")
    await stage.queued(1)
    neighbour = stage.chat()
    await stage.queued(2)
    for name in range(ticket.MAX_RETRIES_IN_PLACE + 1):
        worker = await stage.worker(str(name))
        assert (await worker.requests.get()).chat.messages[0].content == "fatal"
        await worker.die()
    assert (await fatal).response.status_code == 502
    assert fatal.error["code"] == "worker_lost"

    await (await stage.worker("spared")).answer()
    assert (await neighbour).content == "Hi"


@with_cluster()
async def test_a_reply_that_gets_further_each_time_has_more_tries(stage):
    chat = stage.chat()
    for turn in range(ticket.MAX_RETRIES + 1):
        worker = await stage.worker(str(turn))
        request = await worker.accept()
        assert request.resume.generated == list(range(turn))
        worker.say(request, tokens=[turn], content="x" * (turn + 1))
        await worker.die()
    assert (await chat).error["code"] == "worker_lost"
    assert chat.content == "x" * (ticket.MAX_RETRIES + 1)


@with_cluster()
async def test_a_worker_without_heartbeats_is_dropped(stage, monkeypatch):
    monkeypatch.setattr(watchdog, "SILENCE_SECONDS", 1.5)
    first, chat, _ = await begun(stage)
    first.beating = False
    await (await stage.worker("b")).answer(reasoning="Hm.", content="Café!")
    assert (await chat).content == "Café!"
    assert "no heartbeat" in (await first.ended)[1]


@with_cluster(stall_timeout=0.6)
async def test_a_long_prefill_is_progress_and_a_hung_engine_is_not(stage):
    first, chat = await stage.worker("a"), stage.chat()
    request = await first.accept()
    second = await stage.worker("b")
    for steps in range(1, 25):
        first.report(running=1, steps=steps)
        await asyncio.sleep(0.05)
    assert second.requests.empty()

    await second.answer()
    assert (await chat).nodes == ["a", "b"]
    assert await first.cancels.get() == request.id
    assert await stage.metric("workers") == 1

    first.report(running=0, steps=25)
    await until(lambda: len(stage.cluster.registry.pool("m").serving()) == 2)


@with_cluster()
async def test_a_draining_worker_keeps_a_reply_until_another_has_room(stage):
    first, chat, request = await begun(stage)
    first.report(draining=True)
    cramped = await stage.worker("cramped", context=50)
    first.say(request, tokens=[4], content="!")
    await until(lambda: chat.content == "Café!")

    second = await stage.worker("b")
    assert await first.cancels.get() == request.id
    first.say(request, tokens=[5], content=" too late")
    resumed = await second.answer(reasoning="Hm.", content="Café!!")
    assert resumed.resume.generated == [1, 2, 3, 4]
    assert (await chat).content == "Café!!"
    assert cramped.requests.empty()


@with_cluster()
async def test_a_fault_is_tried_elsewhere_and_a_bad_request_is_not(stage):
    first, chat, request = await begun(stage)
    second = await stage.worker("b")
    first.say(request, failure=pb.Failure(message="The device was lost."))
    second.say(await second.requests.get(), failure=pb.Failure(message="Here too."))
    assert (await chat).error["message"] == "Here too."

    await first.die()
    chat = stage.chat()
    invalid = pb.Failure(kind=pb.FAILURE_KIND_INVALID, message="stop: no.", field="stop")
    second.say(await second.requests.get(), failure=invalid)
    assert ((await chat).response.status_code, chat.error["param"]) == (400, "stop")


@with_cluster()
async def test_whole_replies_and_renderings_move_too(stage):
    first = await stage.worker("a")
    whole = asyncio.create_task(stage.http.post("/v1/chat/completions", json=chat_body()))
    first.say(await first.accept(), tokens=[1], content="H")
    prompt = asyncio.create_task(stage.http.post("/apply-template", json=chat_body()))
    await first.requests.get()
    await first.die()

    second = await stage.worker("b")
    await second.answer(content="Hi")
    second.say(await second.requests.get(), rendered=pb.Rendered(text="P"))
    assert (await whole).json()["choices"][0]["message"]["content"] == "Hi"
    assert (await prompt).json() == {"prompt": "P"}
