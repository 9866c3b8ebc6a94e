"""A real coordinator in the test's own event loop, for fake workers to drive step by step."""

import asyncio
import functools
import inspect
import json
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import httpx
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from coordinator.app import run_coordinator
from coordinator.settings import Settings
from tests.support.fake_worker import FakeNode, FakeWorker
from tests.support.models import chat_body
from tests.support.processes import TIMEOUT


async def until(condition):
    while not (value := condition()):
        await asyncio.sleep(0.005)
    return value


class Chat:
    """A streamed request, whose fields grow as it is answered. Await it for its end."""

    def __init__(self, http, body, headers):
        self.response = self.error = self.finish = self.usage = self.stats = None
        self.reasoning = self.content = ""
        self.calls, self.nodes, self.keep_alives, self.done = [], [], 0, False
        self.task = asyncio.create_task(self._read(http, body, headers))

    def __await__(self):
        return self.task.__await__()

    async def _read(self, http, body, headers):
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with http.stream("POST", "/v1/chat/completions", json=body, headers=headers) as reply:
            self.response = reply
            async for line in reply.aiter_lines():
                self.keep_alives += line.startswith(":")
                self.done = self.done or line == "data: [DONE]"
                if line.startswith(("data: {", "{")):
                    self._fold(json.loads(line.removeprefix("data: ")))
        return self

    def _fold(self, chunk):
        self.error, self.usage = chunk.get("error"), chunk.get("usage")
        note = chunk.get("tutti", {})
        self.stats = note if "nodes" in note else self.stats
        if node := note.get("moved_to") or (not self.nodes and note.get("node")):
            self.nodes.append(node)
        for choice in chunk.get("choices", ()):
            self.reasoning += choice["delta"].get("reasoning_content", "")
            self.content += choice["delta"].get("content", "")
            self.calls += choice["delta"].get("tool_calls", [])
            self.finish = choice["finish_reason"] or self.finish


class ClusterFixture:
    def __init__(self, coordinator, http, stack):
        self.coordinator, self.http = coordinator, http
        self.registry, self.dispatcher = (
            coordinator.cluster.registry,
            coordinator.cluster.dispatcher,
        )
        self.address = coordinator.inside_grpc_address
        self._stack = stack

    async def worker(self, name, **options):
        """Returns once it has joined or been refused, as does `node`."""
        workers = self.registry.workers_on
        return await self._join(FakeWorker(self.address, name, **options), lambda: workers(name))

    async def node(self, name, **options):
        node = FakeNode(self.address, name, **options)
        return await self._join(node, lambda: [] if node.peers is None else [node])

    async def _join(self, fake, members):
        self._stack.push_async_callback(fake.close)
        before = set(members())
        await until(lambda: set(members()) - before or fake.ended.done())
        return fake

    def chat(self, text="Hello", model="m", key=None, **fields):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        chat = Chat(self.http, chat_body(model, text) | fields, headers)
        self._stack.callback(chat.task.cancel)
        return chat

    async def queued(self, count, model="m"):
        await until(lambda: len(self.registry.pool(model).queue) == count)

    async def get(self, path, **options):
        return (await self.http.get(path, **options)).json()

    async def metric(self, name, **labels):
        families = text_string_to_metric_families((await self.http.get("/metrics")).text)
        samples = [s for family in families for s in family.samples if s.name == f"tutti_{name}"]
        assert samples, f"no metric is named {name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


@asynccontextmanager
async def open_cluster(**settings):
    async with AsyncExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = Settings(**{"home": home, "port": 0, "grpc_port": 0} | settings)
        coordinator = await stack.enter_async_context(run_coordinator(settings))
        key = settings.admin_key
        http = httpx.AsyncClient(
            base_url=coordinator.inside_url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=TIMEOUT,
            verify=False,  # loading the root certificates would take longer than most tests
        )
        yield ClusterFixture(coordinator, await stack.enter_async_context(http), stack)


def in_loop(test):
    @functools.wraps(test)
    def run(**arguments):
        uvloop.run(asyncio.wait_for(test(**arguments), TIMEOUT * 2))

    return run


def with_cluster(**settings):
    """Run an async test whose first argument is a ClusterFixture with these settings."""

    def decorate(test):
        @functools.wraps(test)
        async def run(**arguments):
            async with open_cluster(**settings) as cluster:
                await test(cluster, **arguments)

        run.__signature__ = inspect.Signature([*inspect.signature(test).parameters.values()][1:])
        return in_loop(run)

    return decorate
