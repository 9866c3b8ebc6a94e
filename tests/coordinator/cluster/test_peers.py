"""Which worker is named as the source of a prompt's cache, and what routing makes of that."""

import pytest

from coordinator.cluster import probes
from tests.support.cluster import until, with_cluster
from tutti_proto import generation_pb2 as pb
from tutti_proto import transfer_pb2 as wire

LONG = "text" * 2000  # 2,000 tokens, as the coordinator counts
EVEN = {"prefill_speed": 100, "decode_speed": 100}
READER = {"prefill_speed": 2000, "decode_speed": 10}
WRITER = {"prefill_speed": 50, "decode_speed": 100}
FAST_LINK = wire.PeerLink(bytes_per_second=1e8, token_bytes=10_000)
SLOW_LINK = wire.PeerLink(bytes_per_second=1e4, token_bytes=10_000)
REFUSED = wire.PeerLink(refusal="its keys are rotated by another RoPE")


async def pair(cluster, link, **workers):
    """Workers that have probed each other, with this result."""
    joined = [
        await cluster.worker(name, **{"cache": {}} | options) for name, options in workers.items()
    ]
    for worker in joined:
        worker.report_transfer(await worker.probes.get(), link=link)
    await until(lambda: all(each.links for each in cluster.registry.pool("m").workers.values()))
    return joined


async def taken(*workers):
    worker = await until(lambda: next((w for w in workers if not w.requests.empty()), None))
    return worker, await worker.accept()


async def first_turn(cluster, *workers):
    """Returns the worker that holds it, the other, and the next turn's messages."""
    chat = cluster.chat(LONG)
    home, request = await taken(*workers)
    assert not request.HasField("cache_peer")
    home.finish(request)
    await chat
    turns = [("user", LONG), ("assistant", "Hi"), ("user", "Go on")]
    (other,) = set(workers) - {home}
    return home, other, [{"role": role, "content": text} for role, text in turns]


@pytest.mark.parametrize(("link", "moves"), [(FAST_LINK, True), (SLOW_LINK, False)])
@with_cluster()
async def test_a_conversation_leaves_a_busy_node_if_its_cache_follows_quickly(cluster, link, moves):
    workers = await pair(cluster, link, a={"load": EVEN}, b={"load": EVEN})
    home, other, messages = await first_turn(cluster, *workers)
    home.report(prefill_backlog=3000, running=1)
    await until(lambda: cluster.registry.workers_on(home.name)[0].backlog == 3000)
    cluster.chat(messages=messages)
    worker, request = await taken(*workers)
    assert (worker, request.cache_peer.node) == ((other, home.name) if moves else (home, ""))


@pytest.mark.parametrize("link", [FAST_LINK, REFUSED])
@with_cluster()
async def test_a_drained_node_is_the_source_for_later_turns_unless_refused(cluster, link):
    workers = await pair(cluster, link, a={"load": EVEN}, b={"load": EVEN})
    home, other, messages = await first_turn(cluster, *workers)
    home.report(draining=True)
    await until(lambda: cluster.registry.pool("m").draining)
    cluster.chat(messages=messages)
    peer = (await other.accept()).cache_peer
    assert (peer.node, peer.prefill) == ("" if link.refusal else home.name, False)


@pytest.mark.parametrize("end", ["fetched", "cancelled", "lost"])
@with_cluster()
async def test_a_source_lingers_from_its_cancel_until_the_fetch_ends(cluster, end):
    workers = await pair(cluster, FAST_LINK, a={"load": EVEN}, b={"load": EVEN})
    chat = cluster.chat()
    source = await until(lambda: next((w for w in workers if not w.requests.empty()), None))
    (target,) = set(workers) - {source}
    source.say(await source.requests.get(), accepted=pb.Accepted(prompt=range(900), max_tokens=9))
    source.report(draining=True)
    request = await target.accept()
    await source.cancels.get()
    assert request.cache_peer.node == source.name
    assert source.commands[-1].linger
    assert sum(node["exports"] for node in (await cluster.get("/api/cluster"))["nodes"]) == 1
    if end == "fetched":
        target.report_transfer(request.cache_peer, request=request.id)
    else:
        chat.task.cancel() if end == "cancelled" else await target.die()
    await until(lambda: source.commands[-1].HasField("linger") and not source.commands[-1].linger)


@pytest.mark.parametrize(
    ("link", "text", "reader", "expected"),
    [
        pytest.param(FAST_LINK, LONG, {}, ("mac", "box"), id="it wins"),
        pytest.param(FAST_LINK, "Hello", {}, ("mac", ""), id="short prompt"),
        pytest.param(SLOW_LINK, LONG, {}, ("box", ""), id="slow link"),
        pytest.param(REFUSED, LONG, {}, ("box", ""), id="refused"),
        pytest.param(FAST_LINK, LONG, {"cache": {"role": 2}}, ("box", ""), id="decode role"),
        pytest.param(FAST_LINK, LONG, {"context": 1024}, ("mac", ""), id="small context"),
        pytest.param(
            FAST_LINK, LONG, {"load": READER | {"decode_speed": 100}}, ("box", ""), id="one is best"
        ),
        pytest.param(
            SLOW_LINK, LONG, {"load": WRITER, "cache": {"role": 1}}, ("mac", "box"), id="role"
        ),
    ],
)
@with_cluster()
async def test_prefill_on_one_node_and_decoding_on_another(cluster, link, text, reader, expected):
    workers = await pair(cluster, link, box={"load": READER} | reader, mac={"load": WRITER})
    cluster.chat(text)
    worker, request = await taken(*workers)
    assert (worker.name, request.cache_peer.node) == expected
    assert request.cache_peer.prefill == bool(expected[1])


@with_cluster()
async def test_a_long_prompt_waits_for_a_fresh_clusters_speeds(cluster):
    box, mac = [await cluster.worker(name, cache={}) for name in ("box", "mac")]
    await until(lambda: not (box.probes.empty() or mac.probes.empty()))
    short = cluster.chat()
    worker, request = await taken(box, mac)
    worker.finish(request)
    await short
    cluster.chat(LONG)
    await cluster.queued(1)
    box.report(**READER)
    assert (await taken(box, mac))[0] is box


@with_cluster()
async def test_a_prefill_node_replies_only_if_no_other_can(cluster):
    box, mac = await pair(
        cluster,
        FAST_LINK,
        box={"load": EVEN, "cache": {"role": 1}},
        mac={"load": WRITER, "slots": 1},
    )
    chats = [cluster.chat(), cluster.chat()]
    await mac.accept()
    await cluster.queued(1)
    await mac.die()
    await box.answer(), await box.answer()
    assert [(await chat).nodes[-1] for chat in chats] == ["box", "box"]


@pytest.mark.parametrize("box", [{}, {"cache": {"layout": 2, "role": 1}}], ids=["older", "layout"])
@with_cluster()
async def test_a_worker_that_cannot_take_part_is_sent_nothing_new(cluster, box):
    older = await cluster.worker("box", load=READER | {"decode_speed": 0.1}, **box)
    mac = await cluster.worker("mac", load=WRITER, cache={})
    cluster.chat(LONG)
    assert not (await mac.accept()).HasField("cache_peer")
    assert not older.commands
    assert mac.probes.empty()


@with_cluster(cache_transfer="never")
async def test_transfers_can_be_switched_off(cluster):
    box = await cluster.worker("box", load=READER, cache={"role": 1})
    mac = await cluster.worker("mac", load=WRITER, cache={})
    cluster.chat(LONG)
    assert not (await box.accept()).HasField("cache_peer")
    assert box.probes.empty()
    assert not mac.commands


@with_cluster()
async def test_a_refusal_is_logged_once_and_shown_until_a_worker_restarts(cluster, caplog):
    a, b = await pair(cluster, REFUSED, a={}, b={})
    a.report_transfer(wire.CachePeer(node="b", worker=b.cache.worker), link=REFUSED)
    view = await cluster.get("/api/cluster")
    assert f"a takes no cache of m from b: {REFUSED.refusal}." in view["warnings"][0]
    assert view["nodes"][0]["workers"][0]["peers"]["b"]["refusal"] == REFUSED.refusal
    await b.die()
    b = await cluster.worker("b", cache={})
    assert (await a.probes.get()).worker == b.cache.worker
    assert not (await cluster.get("/api/cluster"))["warnings"]
    assert caplog.messages.count("a pair failed its cache probe") == 2


@with_cluster()
async def test_only_a_link_that_loses_to_prefill_is_measured_again(cluster, monkeypatch):
    fast, slow = await pair(cluster, SLOW_LINK, fast={"load": EVEN}, slow={"load": EVEN})
    monkeypatch.setattr(probes, "_RETRY_SECONDS", 0)
    fast.report_transfer(await fast.probes.get(), link=FAST_LINK)
    for _ in range(2):
        slow.report_transfer(await slow.probes.get(), link=SLOW_LINK)
    await slow.probes.get()
    assert fast.probes.empty()


@pytest.mark.parametrize(
    ("reported", "shown"),
    [
        ({}, {"device": 3}),
        ({"ram": 1, "peer": 4}, {"ram": 1, "peer": 2}),
        ({"disk": 2, "elsewhere": 3}, {"device": 1, "disk": 2}),
    ],
)
@with_cluster()
async def test_sources_add_up_to_the_prompts_cached_tokens(cluster, reported, shown):
    worker = await cluster.worker("a")
    chat = cluster.chat()
    worker.finish(await worker.accept(), cached_tokens=5, cache_sources=reported)
    expected = {"device": 0, "ram": 0, "disk": 0, "peer": 0} | shown
    assert (await chat).stats["cache_sources"] == expected
    for source, tokens in expected.items():
        assert await cluster.metric("cache_source_tokens_total", source=source) == tokens
