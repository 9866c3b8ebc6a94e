"""Puppets for tests that have no event loop to spare: they play in a thread of their own."""

import asyncio
import inspect
import threading
from functools import partial

from tests.support.processes import PATIENCE, wait_for
from tests.support.puppets import PuppetNode, PuppetWorker


class Backstage:
    """Use it in `with`. Its puppets' methods are called plainly, and block until they are done."""

    def __init__(self, coordinator):
        self._coordinator = coordinator
        self._loop = asyncio.new_event_loop()
        self._puppets = []

    def do(self, function, *arguments, **options):
        async def run():
            result = function(*arguments, **options)
            return await result if inspect.isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result(PATIENCE)

    def worker(self, name, model="m", **options):
        worker = self._start(PuppetWorker, name, model=model, **options)
        wait_for(lambda: model in self._coordinator.nodes().get(name, {}).get("models", ()), name)
        return worker

    def node(self, name, **report):
        node = self._start(PuppetNode, name, **report)
        wait_for(lambda: node.peers is not None, name)
        return node

    def clear(self):
        while self._puppets:
            self.do(self._puppets.pop().close)
        wait_for(lambda: not self._coordinator.nodes(), "the puppets to leave")

    def _start(self, kind, name, **options):
        self._puppets.append(self.do(kind, self._coordinator.address, name, **options))
        return _Strings(self, self._puppets[-1])

    def __enter__(self):
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.clear()
        self._loop.call_soon_threadsafe(self._loop.stop)


class _Strings:
    def __init__(self, backstage, puppet):
        self._backstage, self._puppet = backstage, puppet

    def __getattr__(self, name):
        found = getattr(self._puppet, name)
        if isinstance(found, asyncio.Queue):
            return partial(self._backstage.do, found.get)
        return partial(self._backstage.do, found) if callable(found) else found
