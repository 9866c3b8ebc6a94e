import threading
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import cache

import pytest

from runner.engines import load_engine
from runner.engines.interface import EngineSettings
from runner.generation.engine_core import EngineCore
from runner.models.profile import Profile
from runner.node.messages import CacheSettings
from runner.node.transfer.probe import Probe
from runner.scheduler.tiers.store import CacheStore
from tests.support.processes import TIMEOUT


@pytest.fixture(scope="session")
def worker():
    """`worker(engine, path)` is the Probe of an engine that runs on a thread of its own."""
    with ExitStack() as stack:

        @cache
        def start(name, path, max_kl=CacheSettings.transfer_kl):
            started = Future()

            def run():
                with closing(load_engine(name, path, EngineSettings(threads=1, slots=2))) as engine:
                    store = CacheStore(1 << 26, None, engine.capabilities.trims_anywhere)
                    core = EngineCore(engine, Profile(embedding_size=1), store)  # no renderer
                    started.set_result(Probe(core, store, engine.tokenizer, max_kl))
                    core.run()

            (thread := threading.Thread(target=run, daemon=True)).start()
            probe = started.result(TIMEOUT)
            stack.callback(thread.join)
            stack.callback(probe._core.stop)
            return probe

        yield start
