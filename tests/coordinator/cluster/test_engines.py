"""Replies moving between real nodes, from llama.cpp to MLX and back."""

import asyncio
import itertools
import json
import signal
from contextlib import ExitStack, asynccontextmanager

import psutil
import pytest

from coordinator.cluster.request_state import UnaryRequest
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
LONG_ARGUMENTS = json.dumps({"text": " ".join(f"é{n * n}" for n in range(70))}, ensure_ascii=False)
LONG_CALL = {
    "id": "long-call",
    "format": "harmony",
    "say": f"<|channel|>commentary to=functions.write<|message|>{LONG_ARGUMENTS}<|call|>",
}
SCRIPTS = [*CUT_EVERYWHERE, *LONG, LONG_CALL]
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
    async def cluster(self):
        async with open_cluster(grpc_port=self._port, queue_timeout=120) as cluster:
            for engine in ENGINES:
                await joined(cluster, engine)
                await send_command(cluster, engine, "resume")
            yield cluster


@pytest.fixture(scope="module")
def pair():
    with Pair(lambda engine: scripted_model("harmony", engine, SCRIPTS)) as running:
        yield running


async def joined(cluster, node):
    registry = cluster.registry
    return (await until(lambda: node in registry.nodes and registry.workers_on(node)))[0]


async def send_command(cluster, node, verb):
    assert (await cluster.http.post(f"/api/nodes/{node}/{verb}")).is_success


async def record(cluster, node, request):
    """What one real worker says to a request."""
    state, updates = UnaryRequest(request, LOCAL, node), []
    state.receive = updates.append
    cluster.dispatcher.register(state)
    cluster.dispatcher.enqueue(state)
    await state.answer
    return updates


def summary(chat):
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in chat.calls]
    usage = {name: count for name, count in chat.usage.items() if name != "prompt_tokens_details"}
    return chat.reasoning, chat.content, calls, chat.finish, usage


@both_ways
@in_loop
async def test_a_cut_after_any_token_changes_nothing(pair, source, target):
    """An engine sends several tokens at a time, so a fake worker says its words and dies for it."""
    async with pair.cluster() as cluster:
        vocabulary = (await joined(cluster, source)).hello.model.vocabulary_hash
        for case in CUT_EVERYWHERE:
            body = request_for(case, "m", {})
            await send_command(cluster, target, "drain")
            unbroken = await cluster.chat(**body)
            await send_command(cluster, source, "drain")
            fake = await cluster.worker("fake", slots=200, vocabulary_hash=vocabulary)
            chats = [cluster.chat(**body) for _ in range(unbroken.usage["completion_tokens"])]
            requests = [await fake.requests.get() for _ in chats]

            await send_command(cluster, source, "resume")
            opening, *rest = await record(cluster, source, requests[0])
            tokens = [token for update in rest for token in update.tokens]

            async def say_until(cut, request, accepted=opening.accepted, tokens=tokens, by=fake):
                request.resume.CopyFrom(pb.Resume(accepted=accepted, generated=tokens[:cut]))
                updates = await record(cluster, source, request)
                by.say(request, accepted=accepted, tokens=tokens[:cut])
                for old in itertools.takewhile(lambda each: not each.tokens, updates):
                    by.say(request, reasoning=old.reasoning, content=old.content, calls=old.calls)

            await asyncio.gather(*itertools.starmap(say_until, enumerate(requests)))
            await send_command(cluster, source, "drain")
            await send_command(cluster, target, "resume")
            await fake.die()
            for chat in chats:
                assert ((await chat).error, chat.nodes) == (None, ["fake", target])
                assert summary(chat) == summary(unbroken), case["id"]
            await send_command(cluster, source, "resume")


@both_ways
@in_loop
async def test_a_streamed_call_adds_up_across_engines(pair, source, target):
    """A fake worker repeats what `source` sent up to the call's first piece, and dies."""
    async with pair.cluster() as cluster:
        vocabulary = (await joined(cluster, source)).hello.model.vocabulary_hash
        for node in ENGINES:
            await send_command(cluster, node, "drain")
        fake = await cluster.worker("fake", vocabulary_hash=vocabulary)
        tools = [{"type": "function", "function": {"name": "write"}}]
        chat = cluster.chat("long-call", tools=tools, temperature=0)
        request = await fake.requests.get()
        await send_command(cluster, source, "resume")
        first, *rest = await record(cluster, source, request)
        tokens = [token for update in rest for token in update.tokens][:-20]
        request.resume.CopyFrom(pb.Resume(accepted=first.accepted, generated=tokens))
        piece = next(
            u.call_piece for u in await record(cluster, source, request) if u.call_piece.name
        )
        fake.say(request, accepted=first.accepted, tokens=tokens, call_piece=piece)
        await send_command(cluster, source, "drain")
        await send_command(cluster, target, "resume")
        await fake.die()
        await chat
    assert (chat.error, chat.nodes, chat.finish) == (None, ["fake", target], "tool_calls")
    opening, *pieces = chat.calls
    assert opening["function"] == {"name": "write", "arguments": piece.arguments}
    assert not any("id" in each or each["index"] for each in pieces)
    assert "".join(each["function"]["arguments"] for each in chat.calls) == LONG_ARGUMENTS


async def begin_on(cluster, source, target, **body):
    """Start a reply on `source`, with `target` drained, and return at its first text."""
    await send_command(cluster, target, "drain")
    chat = cluster.chat(**body)
    await until(lambda: chat.reasoning or chat.content or chat.task.done())
    return chat


async def assert_long_reply_moves(cluster, source, target, act):
    workers = [await joined(cluster, node) for node in (source, target)]
    chat = await begin_on(cluster, source, target, **request_for(LONG[0], "m", {}))
    act()
    await send_command(cluster, target, "resume")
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

    async with pair.cluster() as cluster:
        try:
            await assert_long_reply_moves(cluster, source, target, freeze)
        finally:
            pair.nodes[source].signal_all(signal.SIGCONT)
        await joined(cluster, source)
        await send_command(cluster, target, "drain")
        assert (await cluster.chat()).nodes == [source]


@both_ways
@in_loop
async def test_a_killed_worker_loses_its_reply(pair, source, target):
    def kill():
        for worker in psutil.Process(pair.nodes[source].popen.pid).children():
            worker.kill()

    async with pair.cluster() as cluster:
        await assert_long_reply_moves(cluster, source, target, kill)


async def run(cluster, *arguments):
    command = (BIN / "runner", *arguments, "--url", cluster.coordinator.inside_url)
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    assert process.returncode == 0
    return output.decode()


@in_loop
async def test_drain_and_status_commands(pair):
    async with pair.cluster() as cluster:
        assert "mlx is drained" in await run(cluster, "drain", "mlx")
        rows = [line.split() for line in (await run(cluster, "status")).splitlines()]
        assert [row[0] for row in rows if "serving" in row] == ["llamacpp"]
        assert [row[0] for row in rows if "draining" in row] == ["mlx"]


@in_loop
async def test_sigterm_hands_a_reply_over_and_exits(pair):
    """The last test with `pair`, since it leaves one node."""
    node = pair.nodes["mlx"]

    async with pair.cluster() as cluster:
        await assert_long_reply_moves(cluster, "mlx", "llamacpp", node.popen.terminate)
        assert await cluster.metric("failovers_total", cause="drain") == 1
        assert await asyncio.to_thread(node.exit_status) == 0


@in_loop
async def test_a_sampled_reply_of_a_real_model_goes_there_and_back():
    body = {
        "text": "Write a long story about a lighthouse.",
        "temperature": 1,
        "max_tokens": 100,
        "logit_bias": {"2": -100},  # <|im_end|>, so that it cannot end before it has moved
    }
    with Pair(lambda _: SMOLLM, "--context", 512, "--slots", 1) as pair:
        chat = await there_and_back(pair, body)

    assert (chat.error, chat.finish) == (None, "length")
    assert chat.nodes == ["llamacpp", "mlx", "llamacpp"]
    assert chat.usage["completion_tokens"] == 100
    assert len(chat.content.split()) > 30


async def there_and_back(pair, body):
    """A reply that moves from a frozen llama.cpp node to MLX, and back when that one is killed."""
    async with pair.cluster() as cluster:
        chat = await begin_on(cluster, "llamacpp", "mlx", **body)
        pair.nodes["llamacpp"].signal_all(signal.SIGSTOP)
        await send_command(cluster, "mlx", "resume")
        await until(lambda: len(chat.nodes) > 1 or chat.task.done())
        pair.nodes["llamacpp"].signal_all(signal.SIGCONT)
        said = chat.content
        await until(lambda: chat.content != said or chat.task.done())
        pair.nodes["mlx"].kill()
        await chat
    return chat
