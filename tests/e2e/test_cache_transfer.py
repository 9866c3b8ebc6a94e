"""A prompt's cache moving between real nodes, on both engines."""

import asyncio
import itertools
import random
import signal
from collections import defaultdict
from contextlib import ExitStack, asynccontextmanager

import pytest

from coordinator.cluster.dispatcher import Dispatcher
from coordinator.cluster.relay import CacheRelay
from tests.support.cluster import in_loop, open_cluster, until
from tests.support.models import ENGINES, SMOLLM
from tests.support.processes import Node, free_port
from tests.support.random_pairs import random_pair

both_ways = pytest.mark.parametrize(("source", "target"), list(itertools.permutations(ENGINES)))
_seeds = itertools.count()


class Nodes(ExitStack):
    """They find each test's new coordinator by its port."""

    def __init__(self):
        super().__init__()
        self.port, self.models = free_port(), {}

    def node(self, name, engine, models, *flags):
        return Node(name, engine, models, f"127.0.0.1:{self.port}", "--context", 4096, *flags)

    def start(self, engine, models):
        self.models[engine] = models
        self.enter_context(self.node(engine, engine, models))

    @asynccontextmanager
    async def cluster(self, **settings):
        """A tiny model's prefill is about as fast as a transfer, so `auto` could go either way."""
        settings = {"cache_transfer": "always", "queue_timeout": 120} | settings
        async with open_cluster(grpc_port=self.port, **settings) as cluster:
            for name, models in self.models.items():
                await joined(cluster, name, len(models))
                await command(cluster, name, "resume")
            yield cluster


@pytest.fixture(scope="module")
def nodes():
    with Nodes() as running:
        for seed, engine in enumerate(ENGINES):
            models = {"m": random_pair(engine), "window": random_pair(engine, "gpt-oss")}
            running.start(engine, models | {"clash": random_pair(engine, seed=seed)})
        yield running


async def joined(cluster, node, models=1):
    registry = cluster.registry
    await until(lambda: node in registry.nodes and len(registry.workers_on(node)) == models)


async def command(cluster, node, verb):
    assert (await cluster.http.post(f"/api/nodes/{node}/{verb}")).is_success


async def only_on(cluster, node):
    await command(cluster, node, "resume")
    for other in set(ENGINES) - {node}:
        await command(cluster, other, "drain")


def new_text(length=1200):
    """Of as many tokens, with a tiny model."""
    return "".join(random.Random(next(_seeds)).choices("abcdefg ", k=length))


def next_turn(text, more="Go on."):
    turns = [("user", text), ("assistant", "Yes."), ("user", more)]
    return {"messages": [{"role": role, "content": said} for role, said in turns], "max_tokens": 8}


def share(chat, source="peer"):
    assert chat.finish, chat.error
    stats = chat.stats
    assert stats["cached_tokens"] == sum(stats["cache_sources"].values())
    assert stats["cached_tokens"] == chat.usage["prompt_tokens_details"]["cached_tokens"]
    return stats["cache_sources"][source] / stats["prompt_tokens"]


@pytest.fixture
def intercept(monkeypatch):
    """`intercept(function)` awaits it with each chunk of a request's data, and its number."""
    read, numbers = CacheRelay._read, defaultdict(itertools.count)

    def install(function):
        async def read_through(self, transfer):
            chunk = await read(self, transfer)
            if transfer.fetch.request and chunk.data:
                await function(chunk, next(numbers[transfer.fetch.transfer_id]))
            return chunk

        monkeypatch.setattr(CacheRelay, "_read", read_through)

    return install


@both_ways
@pytest.mark.parametrize("model", ["m", "window"])
@in_loop
async def test_a_later_turn_fetches_from_a_drained_node(nodes, model, source, target):
    async with nodes.cluster(api_keys=("one", "two"), admin_key="admin") as cluster:
        text = new_text()
        await only_on(cluster, source)
        await cluster.chat(text, model, "one", max_tokens=4)
        await only_on(cluster, target)
        cold = await cluster.chat("", model, "two", **next_turn(text))
        assert cold.stats["cached_tokens"] < 10, "another key must get nothing"
        assert not await cluster.metric("cache_transfer_bytes_total")

        moved = await cluster.chat("", model, "one", **next_turn(text))
        assert moved.nodes == [target]
        assert share(moved) > 0.9
        assert moved.content == cold.content
        assert await cluster.metric("cache_transfers_total", outcome="done") == 1


@both_ways
@in_loop
async def test_a_moved_reply_takes_its_cache_along(nodes, source, target, monkeypatch):
    def receive(self, worker, report, receive=Dispatcher.receive):
        """The source seems slow, since only its first text arrives."""
        if worker.node == source and any(s.phase == "answering" for s in worker.assigned.values()):
            report.ClearField("updates")
        for update in report.updates if worker.node == source else ():
            update.ClearField("finish")
        receive(self, worker, report)

    monkeypatch.setattr(Dispatcher, "receive", receive)
    async with nodes.cluster() as cluster:
        await only_on(cluster, source)
        chat = cluster.chat(new_text(), max_tokens=100, loop_guard=False)
        await until(lambda: chat.content)
        await only_on(cluster, target)
        assert (await chat).nodes == [source, target]
        assert share(chat) > 0.9


@in_loop
async def test_only_the_blocks_that_the_target_lacks_are_sent_and_only_once(nodes, intercept):
    sent = []

    async def count(chunk, _):
        sent.append(chunk)

    intercept(count)
    async with nodes.cluster() as cluster:
        text, more = new_text(1300), new_text(1300)
        await only_on(cluster, "llamacpp")
        await cluster.chat(text, max_tokens=1)
        await only_on(cluster, "mlx")
        await cluster.chat(**next_turn(text, more))
        assert len(sent) == 11
        await only_on(cluster, "llamacpp")
        for chat in [cluster.chat(**next_turn(text, more)) for _ in range(3)]:
            assert (await chat).stats["cached_tokens"] == chat.stats["prompt_tokens"] - 1
        assert len(sent) == 11 + 11


@in_loop
async def test_other_weights_under_one_name_are_refused_before_they_are_needed(nodes):
    async with nodes.cluster() as cluster:
        workers = [w for name in ENGINES for w in cluster.registry.workers_on(name)]
        await until(lambda: all(w.links and w.load.prefill_speed for w in workers))
        view = await cluster.get("/api/cluster")
        assert len(view["warnings"]) == 2
        assert all("takes no cache of clash" in warning for warning in view["warnings"])
        assert view["totals"]["requests"] == 0

        text = new_text()
        await only_on(cluster, "llamacpp")
        await cluster.chat(text, "clash", max_tokens=1)
        await only_on(cluster, "mlx")
        assert share(await cluster.chat("", "clash", **next_turn(text))) == 0


@in_loop
async def test_a_pair_is_probed_when_needed_if_it_was_not_before(nodes, monkeypatch):
    monkeypatch.setattr("coordinator.cluster.probes._SOURCES", 0)
    async with nodes.cluster() as cluster:
        await command(cluster, "llamacpp", "drain")
        with nodes.node("late", "llamacpp", {"m": random_pair("llamacpp", rope_base=500)}):
            await joined(cluster, "late")
            await command(cluster, "mlx", "drain")
            await cluster.chat(text := new_text(), max_tokens=1)
            await command(cluster, "late", "drain")
            await command(cluster, "mlx", "resume")
            assert share(await cluster.chat(**next_turn(text))) == 0
            assert await cluster.metric("cache_transfers_total", outcome="refused") == 1
            assert "another RoPE" in "".join((await cluster.get("/api/cluster"))["warnings"])


@in_loop
async def test_a_node_that_has_lost_its_copy_fetches_it_again(nodes):
    async with nodes.cluster() as cluster:
        text = new_text()
        for _ in range(2):
            with nodes.node("new", "llamacpp", {"m": random_pair("llamacpp")}):
                await joined(cluster, "new")
                await command(cluster, "new", "drain")
                await only_on(cluster, "llamacpp")
                await cluster.chat(text, max_tokens=1)
                await only_on(cluster, "new")
                assert share(await cluster.chat(text, max_tokens=1)) > 0.9
            await until(lambda: not cluster.registry.workers_on("new"))
            await until(lambda: "new" not in cluster.registry.nodes)
        assert await cluster.metric("cache_transfers_total", outcome="done") == 2


@in_loop
async def test_rubbish_costs_only_the_rest_of_the_prompt(nodes, intercept):
    async def corrupt(chunk, number):
        if number == 3:
            chunk.data = chunk.data[:-2] + bytes(255 - byte for byte in chunk.data[-2:])

    intercept(corrupt)
    async with nodes.cluster() as cluster:
        await only_on(cluster, "llamacpp")
        first = await cluster.chat(text := new_text(), max_tokens=8)
        await only_on(cluster, "mlx")
        again = await cluster.chat(text, max_tokens=8)
        assert again.content == first.content
        assert again.stats["cached_tokens"] == 3 * 128
        assert await cluster.metric("cache_transfers_total", outcome="failed") == 1


@in_loop
async def test_a_cancel_stops_a_transfer(nodes, intercept):
    held, stopped = asyncio.Event(), asyncio.Event()

    async def hold(*_):
        held.set()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    intercept(hold)
    async with nodes.cluster() as cluster:
        await only_on(cluster, "llamacpp")
        await cluster.chat(text := new_text(), max_tokens=1)
        await only_on(cluster, "mlx")
        chat = cluster.chat(text)
        await held.wait()
        assert (await cluster.chat(max_tokens=4)).finish, "other replies go on meanwhile"
        chat.task.cancel()
        await stopped.wait()
        while not await cluster.metric("cache_transfers_total", outcome="cancelled"):
            await asyncio.sleep(0.01)


@in_loop
async def test_a_prefill_node_reads_for_mlx_and_may_freeze_or_die(nodes, intercept):
    models = {"m": random_pair("llamacpp"), "window": random_pair("llamacpp", "gpt-oss")}
    faults = []

    async def fail(_, number):
        if faults and number == 2:
            box.signal_all(faults[0])
            await asyncio.Future()

    intercept(fail)
    async with nodes.cluster(api_keys=("one", "two"), admin_key="admin") as cluster:
        await only_on(cluster, "mlx")
        texts = [new_text() for _ in range(4)]
        cases = list(zip(texts, ["m", "window", "m", "m"], strict=True))
        cold = [(await cluster.chat(*case, "two", max_tokens=8)).content for case in cases]
        with nodes.node("box", "llamacpp", models, "--role", "prefill") as box:
            for case, wanted, fault in zip(
                cases, cold, [None, None, signal.SIGSTOP, signal.SIGKILL], strict=True
            ):
                box.signal_all(signal.SIGCONT)
                await joined(cluster, "box", len(models))
                faults[:] = [fault] if fault else []
                chat = await cluster.chat(*case, "one", max_tokens=8)
                assert (chat.nodes, chat.content) == (["mlx"], wanted)
                assert share(chat) < 0.25 if fault else share(chat) > 0.9


@in_loop
async def test_a_terminated_node_waits_until_its_caches_are_fetched(nodes, intercept):
    async def delay(_, number):
        await asyncio.sleep(1 if number == 0 else 0)

    intercept(delay)
    async with nodes.cluster() as cluster:
        with nodes.node("leaving", "mlx", {"m": random_pair("mlx")}) as leaving:
            await joined(cluster, "leaving")
            await only_on(cluster, "leaving")
            chat = cluster.chat(new_text(), max_tokens=2000, loop_guard=False)
            await until(lambda: chat.content)
            leaving.popen.terminate()
            await command(cluster, "llamacpp", "resume")
            assert (await chat).nodes == ["leaving", "llamacpp"]
            assert share(chat) > 0.9
            assert await asyncio.to_thread(leaving.exit_status) == 0
            assert len(list(leaving.home.glob("kv-cache/*/*.kv"))) >= 10


@in_loop
async def test_a_real_model_keeps_its_prompt_from_llamacpp_to_mlx_and_back():
    """Between two quantizations."""
    with Nodes() as nodes:
        nodes.start("llamacpp", {"m": f"{SMOLLM}:Q8_0"})
        nodes.start("mlx", {"m": SMOLLM})
        async with nodes.cluster() as cluster:
            for source, target in itertools.permutations(ENGINES):
                text = f"{source} notes. " + " ".join(f"Shelf {n} is empty." for n in range(50))
                text += " The key is under the mat. Where is the key?"
                await only_on(cluster, source)
                first = await cluster.chat(text, max_tokens=8)
                await only_on(cluster, target)
                again = await cluster.chat(text, max_tokens=8)
                assert again.nodes == [target]
                assert share(again) > 0.9
                assert again.content == first.content
