import asyncio
from contextlib import asynccontextmanager, closing

import pytest

from runner.engines.interface import EngineSettings
from runner.node.launcher import WorkerLauncher
from runner.node.membership import JoinConfig
from runner.node.messages import CacheSettings
from runner.node.model_store import ModelStore
from runner.node.node import Node, NodeSettings
from runner.node.tasks import running
from tests.support.cluster import until


@pytest.fixture
def open_node():
    """A real node named `n` in the test's own loop, with llama.cpp workers. Nothing is loaded."""

    @asynccontextmanager
    async def opened(cluster, named, catalog=(), memory=None, idle_timeout=None):
        engine, cache = EngineSettings(threads=1), CacheSettings(ram_bytes=0, transfers=False)
        settings = NodeSettings("n", "llamacpp", engine, memory, 60, 0, cache, idle_timeout)
        store = ModelStore(catalog)
        for spec in named:
            store.add(spec)
        with closing(WorkerLauncher()) as launcher:
            await asyncio.to_thread(launcher.device, "llamacpp")
            join = JoinConfig([cluster.address], cluster.coordinator.access.join_token)
            node = Node(settings, launcher, store, join)
            try:
                async with running(node.run()):
                    await until(lambda: cluster.registry.nodes)
                    yield node
            finally:
                await node.close()

    return opened
