"""What the relay does when a worker is lost, with workers that a test plays."""

import asyncio

import pytest

from coordinator.cluster import request_state, watchdog
from coordinator.cluster.affinity import Affinity
from coordinator.cluster.generation import GenerationStream
from coordinator.security.caller import LOCAL
from tests.support.cluster import until, with_cluster
from tests.support.fake_worker import PROMPT
from tests.support.models import chat_body
from tutti_proto import generation_pb2 as pb

CALL = pb.ToolCall(name="look", arguments='{"at": 1}')
TOOLS = [{"type": "function", "function": {"name": "look"}}]


async def begun(cluster, name="a", **output):
    """A chat of which `name` has given three tokens."""
    worker, chat = await cluster.worker(name), cluster.chat(tools=TOOLS)
    request = await worker.accept()
    worker.say(request, tokens=[1, 2, 3], **output or {"reasoning": "Hm.", "content": "Café"})
    await until(lambda: chat.content or chat.calls)
    return worker, chat, request


@with_cluster()
async def test_the_next_worker_gets_the_tokens_and_the_client_only_what_is_new(cluster):
    first, chat, _ = await begun(cluster)
    second = await cluster.worker("b")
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
    assert await cluster.metric("failovers_total", cause="lost") == 1
    assert await cluster.metric("generated_tokens_total") == 4


@with_cluster()
async def test_a_delivered_call_is_not_delivered_again(cluster):
    first, chat, _ = await begun(cluster, calls=[CALL])
    await first.die()
    await (await cluster.worker("b")).answer(calls=[CALL, CALL])

    calls = (await chat).calls
    assert [call["index"] for call in calls] == [0, 1]
    assert calls[0]["id"] != calls[1]["id"]


@pytest.mark.parametrize(
    "replay",
    [{"reasoning": "Hm.", "content": "Cafe"}, {"reasoning": "Hm."}, {"content": "Café noir"}],
    ids=["altered", "short", "without its reasoning"],
)
@with_cluster()
async def test_a_replay_that_differs_is_an_error_and_no_finish(cluster, replay):
    first, chat, _ = await begun(cluster)
    await first.die()
    await (await cluster.worker("b")).answer(**replay)

    await chat
    assert chat.error["code"] == "failover_mismatch"
    assert (chat.content, chat.finish, chat.done) == ("Café", None, False)


@with_cluster(keep_alive=0.02)
async def test_a_reply_waits_with_keep_alives_for_a_worker_of_its_vocabulary(cluster):
    first, chat, _ = await begun(cluster)
    await first.die()
    stranger = await cluster.worker("other", vocabulary_hash="other")
    seen = chat.keep_alives
    await until(lambda: chat.keep_alives > seen + 2)
    assert stranger.requests.empty()
    assert (await cluster.get("/api/requests"))["requests"][0]["phase"] == "moving"

    await stranger.die()
    await (await cluster.worker("b")).answer(reasoning="Hm.", content="Café!")
    assert (await chat).content == "Café!"


@with_cluster(queue_timeout=0.3)
async def test_no_worker_in_time_is_an_error(cluster):
    first, chat, _ = await begun(cluster)
    await first.die()
    assert (await chat).error["code"] == "no_worker"
    assert chat.finish is None

    later = await cluster.chat()
    assert later.response.status_code == 503
    assert later.response.headers["retry-after"]


@with_cluster()
async def test_a_poison_request_takes_down_neither_every_worker_nor_its_neighbour(cluster):
    poison = cluster.chat("poison")
    await cluster.queued(1)
    neighbour = cluster.chat()
    await cluster.queued(2)
    for name in range(request_state.MAX_RETRIES_WITHOUT_PROGRESS + 1):
        worker = await cluster.worker(str(name))
        assert (await worker.requests.get()).chat.messages[0].content == "poison"
        await worker.die()
    assert (await poison).response.status_code == 502
    assert poison.error["code"] == "worker_lost"

    await (await cluster.worker("spared")).answer()
    assert (await neighbour).content == "Hi"


@with_cluster()
async def test_a_reply_that_gets_further_each_time_has_more_tries(cluster):
    chat = cluster.chat()
    for turn in range(request_state.MAX_RETRIES + 1):
        worker = await cluster.worker(str(turn))
        request = await worker.accept()
        assert request.resume.generated == list(range(turn))
        worker.say(request, tokens=[turn], content="x" * (turn + 1))
        await worker.die()
    assert (await chat).error["code"] == "worker_lost"
    assert chat.content == "x" * (request_state.MAX_RETRIES + 1)


@with_cluster()
async def test_a_worker_without_heartbeats_is_dropped(cluster, monkeypatch):
    monkeypatch.setattr(watchdog, "SILENCE_SECONDS", 1.5)
    first, chat, _ = await begun(cluster)
    first.sends_heartbeats = False
    await (await cluster.worker("b")).answer(reasoning="Hm.", content="Café!")
    assert (await chat).content == "Café!"
    assert "no heartbeat" in (await first.ended)[1]


@with_cluster(stall_timeout=1.6)
async def test_a_long_prefill_is_progress_and_a_hung_engine_is_not(cluster):
    first, chat = await cluster.worker("a"), cluster.chat()
    request = await first.accept()
    second = await cluster.worker("b")
    for steps in range(1, 45):
        first.report(running=1, steps=steps)
        await asyncio.sleep(0.05)
    assert second.requests.empty()

    await second.answer()
    assert (await chat).nodes == ["a", "b"]
    assert await first.cancels.get() == request.id
    assert await cluster.metric("workers") == 1

    first.report(running=0, steps=45)
    await until(lambda: len(cluster.registry.pool("m").serving()) == 2)


@with_cluster()
async def test_a_draining_worker_keeps_a_reply_until_another_has_room(cluster):
    first, chat, request = await begun(cluster)
    first.report(draining=True)
    small = await cluster.worker("small", context=50)
    first.say(request, tokens=[4], content="!")
    await until(lambda: chat.content == "Café!")

    second = await cluster.worker("b")
    assert await first.cancels.get() == request.id
    first.say(request, tokens=[5], content=" too late")
    resumed = await second.answer(reasoning="Hm.", content="Café!!")
    assert resumed.resume.generated == [1, 2, 3, 4]
    assert (await chat).content == "Café!!"
    assert small.requests.empty()


@with_cluster()
async def test_a_fault_is_tried_elsewhere_and_a_bad_request_is_not(cluster):
    first, chat, request = await begun(cluster)
    second = await cluster.worker("b")
    first.say(request, failure=pb.Failure(message="The device was lost."))
    second.say(await second.requests.get(), failure=pb.Failure(message="Here too."))
    assert (await chat).error["message"] == "Here too."

    await first.die()
    chat = cluster.chat()
    invalid = pb.Failure(kind=pb.FAILURE_KIND_INVALID, message="stop: no.", field="stop")
    second.say(await second.requests.get(), failure=invalid)
    assert ((await chat).response.status_code, chat.error["param"]) == (400, "stop")


@with_cluster()
async def test_whole_replies_and_renderings_move_too(cluster):
    first = await cluster.worker("a")
    whole = asyncio.create_task(cluster.http.post("/v1/chat/completions", json=chat_body()))
    first.say(await first.accept(), tokens=[1], content="H")
    prompt = asyncio.create_task(cluster.http.post("/apply-template", json=chat_body()))
    await first.requests.get()
    await first.die()

    second = await cluster.worker("b")
    await second.answer(content="Hi")
    second.say(await second.requests.get(), rendered=pb.Rendered(text="P"))
    assert (await whole).json()["choices"][0]["message"]["content"] == "Hi"
    assert (await prompt).json() == {"prompt": "P"}


@pytest.mark.parametrize(
    ("owner", "method", "ending"),
    [
        (Affinity, "locate", None),
        (Affinity, "record", None),
        (GenerationStream, "receive", {"content": "H"}),
        (GenerationStream, "complete", {"finish": pb.Finish()}),
        (GenerationStream, "interrupt", {"busy": pb.Busy()}),
        (GenerationStream, "interrupt", "death"),
    ],
)
@with_cluster()
async def test_a_bug_ends_its_own_request_and_no_other(cluster, monkeypatch, owner, method, ending):
    def fail_once(*_):
        monkeypatch.undo()
        raise KeyError("a bug")

    worker = await cluster.worker("a")
    monkeypatch.setattr(owner, method, fail_once)
    broken = cluster.chat()
    request = await (worker.requests.get() if ending or method == "record" else broken)
    neighbour = cluster.chat()
    await until(worker.requests.qsize)
    if ending == "death":
        await worker.die()
        worker = await cluster.worker("b")
    elif ending:
        worker.say(request, **ending)
    assert (await broken).response.status_code == 500
    await worker.answer()
    assert (await neighbour).content == "Hi"
    assert await cluster.get("/api/requests") == {"requests": []}
    assert await cluster.metric("running_requests") == 0


@with_cluster()
async def test_a_worker_that_refuses_a_resumed_reply_is_passed_over(cluster):
    """An older one refuses a schema that a newer one has trimmed, with a warning."""
    first = await cluster.worker("a")
    stream = cluster.coordinator.cluster.submit(pb.Request(model="m"), LOCAL)
    first.say(await first.requests.get(), accepted=pb.Accepted(warnings=["Dropped `not`."]))
    await first.die()
    older = await cluster.worker("older")
    request, newer = await older.requests.get(), await cluster.worker("newer")
    older.say(request, failure=pb.Failure(kind=pb.FAILURE_KIND_INVALID))
    await newer.answer()
    *_, finished = [event async for event in stream]
    assert (finished.nodes, finished.warnings) == (["a", "newer"], ["Dropped `not`."])
