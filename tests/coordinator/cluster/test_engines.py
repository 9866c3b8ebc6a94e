"""Replies moving between real nodes, from llama.cpp to MLX and back."""

import asyncio
import itertools
import signal
from contextlib import ExitStack, asynccontextmanager

import psutil
import pytest

from coordinator.cluster.ticket import Question
from coordinator.security.caller import LOCAL
from tests.scripted.check import request_for
from tests.support.cluster import in_loop, open_cluster, until
from tests.support.models import CASES, ENGINES, LONG, SMOLLM, scripted_model
from tests.support.processes import BIN, Node, free_port
from tutti_proto import generation_pb2 as pb

CUT_EVERYWHERE = [
    case
    for case in CASES
    if case["id"]
    in ("h-preamble-call", "h-multibyte", "h-schema-is-enforced", "h-stop-skips-reasoning")
]
DIRECTIONS = list(itertools.permutations(ENGINES))
both_ways = pytest.mark.parametrize(("source", "target"), DIRECTIONS)


class Pair(ExitStack):
    """A node on each engine, named after it. They find each test's new coordinator by its port."""

    def __init__(self, model_for, *flags):
        super().__init__()
        self._port = free_port()
        self._model_for, self._flags = model_for, flags
        self.nodes = {}
        for engine in ENGINES:
            self.start(engine)

    def start(self, engine):
        models, address = {"m": self._model_for(engine)}, f"127.0.0.1:{self._port}"
        self.nodes[engine] = self.enter_context(Node(engine, engine, models, address, *self._flags))

    @asynccontextmanager
    async def stage(self):
        async with open_cluster(grpc_port=self._port, queue_timeout=120) as stage:
            for engine in ENGINES:
                await joined(stage, engine)
                await order(stage, engine, "resume")
            yield stage


@pytest.fixture(scope="module")
def pair():
    with Pair(lambda engine: scripted_model("harmony", engine, CUT_EVERYWHERE + LONG)) as running:
        yield running


async def joined(stage, node):
    registry = stage.cluster.registry
    return (await until(lambda: node in registry.nodes and registry.workers_on(node)))[0]


async def order(stage, node, verb):
    assert (await stage.http.post(f"/api/nodes/{node}/{verb}")).is_success


async def record(stage, node, request):
    """What one real worker says to a request."""
    ticket, updates = Question(request, LOCAL), []
    ticket.receive = updates.append
    ticket.avoid = {w for w in stage.cluster.registry.pool("m").workers.values() if w.node != node}
    stage.cluster.dispatcher.register(ticket)
    stage.cluster.dispatcher.enqueue(ticket)
    await ticket.answer
    return updates


def summary(chat):
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in chat.calls]
    usage = {name: count for name, count in chat.usage.items() if name != "prompt_tokens_details"}
    return chat.reasoning, chat.content, calls, chat.finish, usage


@both_ways
@in_loop
async def test_a_cut_after_any_token_changes_nothing(pair, source, target):
    """An engine sends several tokens at a time, so a puppet says its words and dies for it."""
    async with pair.stage() as stage:
        vocabulary = (await joined(stage, source)).hello.model.vocabulary_hash
        for case in CUT_EVERYWHERE:
            body = request_for(case, "m", {})
            await order(stage, target, "drain")
            unbroken = await stage.chat(**body)
            await order(stage, source, "drain")
            puppet = await stage.worker("puppet", slots=200, vocabulary_hash=vocabulary)
            chats = [stage.chat(**body) for _ in range(unbroken.usage["completion_tokens"])]
            requests = [await puppet.requests.get() for _ in chats]

            await order(stage, source, "resume")
            opening, *rest = await record(stage, source, requests[0])
            tokens = [token for update in rest for token in update.tokens]

            async def say_until(cut, request, accepted=opening.accepted, tokens=tokens, by=puppet):
                request.resume.CopyFrom(pb.Resume(accepted=accepted, generated=tokens[:cut]))
                updates = await record(stage, source, request)
                by.say(request, accepted=accepted, tokens=tokens[:cut])
                for old in itertools.takewhile(lambda each: not each.tokens, updates):
                    by.say(request, reasoning=old.reasoning, content=old.content, calls=old.calls)

            await asyncio.gather(*itertools.starmap(say_until, enumerate(requests)))
            await order(stage, source, "drain")
            await order(stage, target, "resume")
            await puppet.die()
            for chat in chats:
                assert ((await chat).error, chat.nodes) == (None, ["puppet", target])
                assert summary(chat) == summary(unbroken), case["id"]
            await order(stage, source, "resume")


async def begin_on(stage, source, target, **body):
    """Start a reply on `source`, with `target` drained, and return at its first text."""
    await order(stage, target, "drain")
    chat = stage.chat(**body)
    await until(lambda: chat.reasoning or chat.content or chat.task.done())
    return chat


async def assert_long_reply_moves(stage, source, target, act):
    workers = [await joined(stage, node) for node in (source, target)]
    chat = await begin_on(stage, source, target, **request_for(LONG[0], "m", {}))
    act()
    await order(stage, target, "resume")
    await chat

    wanted = LONG[0]["expect"]
    assert (chat.error, chat.nodes, chat.finish) == (None, [source, target], "stop")
    assert (chat.reasoning, chat.content) == (wanted["reasoning"], wanted["content"])
    shares = [worker.generated_tokens for worker in workers]
    assert min(shares) > 0
    assert sum(shares) == chat.usage["completion_tokens"]  # so it did not start again


@both_ways
@in_loop
async def test_a_frozen_node_loses_its_reply_and_rejoins_when_it_wakes(pair, source, target):
    def freeze():
        pair.nodes[source].signal_all(signal.SIGSTOP)

    async with pair.stage() as stage:
        try:
            await assert_long_reply_moves(stage, source, target, freeze)
        finally:
            pair.nodes[source].signal_all(signal.SIGCONT)
        await joined(stage, source)
        await order(stage, target, "drain")
        assert (await stage.chat()).nodes == [source]


@both_ways
@in_loop
async def test_a_killed_worker_loses_its_reply(pair, source, target):
    def kill():
        for worker in psutil.Process(pair.nodes[source].popen.pid).children():
            worker.kill()

    async with pair.stage() as stage:
        await assert_long_reply_moves(stage, source, target, kill)


async def run(stage, *arguments):
    command = (BIN / "runner", *arguments, "--url", stage.coordinator.inside_url)
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    assert process.returncode == 0
    return output.decode()


@in_loop
async def test_drain_and_status_commands(pair):
    async with pair.stage() as stage:
        assert "mlx is drained" in await run(stage, "drain", "mlx")
        rows = [line.split() for line in (await run(stage, "status")).splitlines()]
        assert [row[0] for row in rows if "serving" in row] == ["llamacpp"]
        assert [row[0] for row in rows if "draining" in row] == ["mlx"]


@in_loop
async def test_sigterm_hands_a_reply_over_and_exits(pair):
    node = pair.nodes["mlx"]

    async with pair.stage() as stage:
        await assert_long_reply_moves(stage, "mlx", "llamacpp", node.popen.terminate)
        assert await stage.metric("failovers_total", cause="drain") == 1
        assert await asyncio.to_thread(node.exit_status) == 0
    pair.start("mlx")


@in_loop
async def test_a_sampled_reply_of_a_real_model_goes_there_and_back():
    body = {
        "text": "Write a long story about a lighthouse.",
        "temperature": 1,
        "max_tokens": 100,
        "logit_bias": {"2": -100},  # <|im_end|>, so that it cannot end before it has moved
    }
    with Pair(lambda _: SMOLLM, "--context", 512, "--slots", 1) as pair:
        async with pair.stage() as stage:
            chat = await begin_on(stage, "llamacpp", "mlx", **body)
            pair.nodes["llamacpp"].signal_all(signal.SIGSTOP)
            await order(stage, "mlx", "resume")
            await until(lambda: len(chat.nodes) > 1 or chat.task.done())
            pair.nodes["llamacpp"].signal_all(signal.SIGCONT)
            said = chat.content
            await until(lambda: chat.content != said or chat.task.done())
            pair.nodes["mlx"].kill()
            await chat

    assert (chat.error, chat.finish) == (None, "length")
    assert chat.nodes == ["llamacpp", "mlx", "llamacpp"]
    assert chat.usage["completion_tokens"] == 100
    assert len(chat.content.split()) > 30
