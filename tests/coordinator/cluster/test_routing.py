"""Which worker gets a request."""

from collections import Counter

import pytest

from coordinator.errors import ApiError
from coordinator.security.caller import LOCAL
from tests.support.cluster import until, with_cluster
from tutti_proto import generation_pb2 as pb

FAST = {"decode_speed": 100, "prefill_speed": 1000}
SLOW = {"decode_speed": 10, "prefill_speed": 100}


async def taker(*workers):
    return await until(lambda: next((w for w in workers if not w.requests.empty()), None))


def conversation(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        pytest.param({"load": FAST | {"running": 2}}, {"load": SLOW}, id="fast though busy"),
        pytest.param({"load": FAST}, {"load": FAST | {"running": 1}}, id="idle"),
        pytest.param({"load": FAST}, {"load": FAST | {"prefill_backlog": 900}}, id="no backlog"),
        pytest.param({"load": SLOW}, {"load": FAST, "context": 512}, id="room for the prompt"),
        pytest.param({"load": SLOW}, {"load": FAST | {"draining": True}}, id="not draining"),
        pytest.param({}, {"load": FAST | {"running": 1}}, id="unmeasured gets a try"),
    ],
)
@with_cluster()
async def test_the_worker_that_would_finish_first(cluster, better, worse):
    workers = await cluster.worker("better", **better), await cluster.worker("worse", **worse)
    for n in range(5):
        chat = cluster.chat(f"{n} " + "text" * 1000)
        await (await taker(*workers)).answer()
        assert (await chat).nodes == ["better"]


@with_cluster()
async def test_a_burst_spreads_over_equal_workers(cluster):
    workers = [await cluster.worker(name, load=FAST) for name in "abc"]
    for n in range(9):
        cluster.chat(str(n))
    await until(lambda: sum(worker.requests.qsize() for worker in workers) == 9)
    assert [worker.requests.qsize() for worker in workers] == [3, 3, 3]


@pytest.mark.parametrize("size", [3, 24], ids=["small pool", "sampled pool"])
@with_cluster()
async def test_follow_ups_return_to_their_cache(cluster, size):
    workers = [await cluster.worker(f"w{n}", load=FAST) for n in range(size)]
    talks = [[f"Question {n}"] for n in range(6)]
    homes = []
    for _ in range(3):
        chats = [cluster.chat(messages=conversation(*talk)) for talk in talks]
        await until(lambda: sum(worker.requests.qsize() for worker in workers) == 6)
        for _ in talks:
            await (await taker(*workers)).answer()
        homes.append([(await chat).nodes[0] for chat in chats])
        talks = [[*talk, "Hi", "Go on"] for talk in talks]
    assert homes[0] == homes[1] == homes[2]
    assert max(Counter(homes[0]).values()) <= 2


@with_cluster()
async def test_a_long_shared_system_prompt_draws_new_conversations(cluster):
    workers = [await cluster.worker(name, load=FAST, context=1 << 16) for name in "abc"]
    nodes = set()
    for n in range(6):
        chat = cluster.chat("Rules. " * 3000 + f"Question {n}")
        await (await taker(*workers)).answer()
        nodes.update((await chat).nodes)
    assert len(nodes) == 1


@with_cluster()
async def test_a_worker_that_has_missed_heartbeats_is_passed_over(cluster):
    quiet, slow = await cluster.worker("quiet", load=FAST), await cluster.worker("slow", load=SLOW)
    quiet.sends_heartbeats = False
    await until(lambda: cluster.registry.workers_on("quiet")[0].overdue)
    cluster.chat()
    assert await taker(quiet, slow) is slow


@with_cluster()
async def test_a_prompt_is_too_long_only_for_the_largest_context(cluster):
    small = await cluster.worker("small", load=FAST, context=1000)
    large = await cluster.worker("large", load=SLOW, context=2000)
    chat = cluster.chat()
    for worker in (small, large):
        failure = pb.Failure(kind=pb.FAILURE_KIND_TOO_LONG, message=f"Over {worker.model.context}.")
        worker.say(await worker.requests.get(), failure=failure)
    assert (await chat).response.status_code == 400
    assert (chat.error["code"], chat.error["message"]) == ("context_length_exceeded", "Over 2000.")


@with_cluster(queue_timeout=0.2)
async def test_a_pinned_request_goes_to_its_node_and_never_moves(cluster):
    fast, slow = await cluster.worker("fast", load=FAST), await cluster.worker("slow", load=SLOW)
    with pytest.raises(ApiError, match="Those that are: fast, slow"):
        await anext(cluster.coordinator.cluster.submit(pb.Request(model="m"), LOCAL, "other"))

    reply = cluster.coordinator.cluster.submit(pb.Request(model="m"), LOCAL, "slow")
    await slow.accept()
    await slow.die()
    assert (await anext(reply)).node == "slow"
    with pytest.raises(ApiError, match="pinned"):
        await anext(reply)
    assert fast.requests.empty()
