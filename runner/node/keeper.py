"""Keeps one model's worker running, and starts it again when it dies."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from runner.errors import RunnerError
from runner.node import pipe
from runner.node.process import WorkerProcess, spawn_worker

log = logging.getLogger(__name__)

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 30.0
_HEALTHY_SECONDS = 60.0  # a worker that lived this long is not crashing in a loop


class Keeper:
    def __init__(
        self, start: pipe.Start, orders: pipe.Orders, patience: float, changed: Callable[[], None]
    ) -> None:
        self.ready: pipe.Ready | None = None  # None while the worker starts or restarts
        self.error = ""
        self._busy = False
        self.last_used = time.monotonic()
        self._start = start
        self._orders = orders
        self._patience = patience
        self._changed = changed
        self._worker: WorkerProcess | None = None
        self._steps = 0
        self._has_served = asyncio.Event()
        self._task = asyncio.create_task(self._keep())

    @property
    def is_idle(self) -> bool:
        """Not until a pulse has had time to show the request that a model was loaded for."""
        settled = time.monotonic() - self.last_used > 1.5 * pipe.PULSE_SECONDS
        return self._has_served.is_set() and settled and not self._busy

    async def loaded(self) -> None:
        """Wait for the first load. One that fails is not tried again, and raises RunnerError."""
        served = asyncio.create_task(self._has_served.wait())
        try:
            await asyncio.wait([served, self._task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            served.cancel()
        if not self._has_served.is_set():
            raise RunnerError(f"cannot load {self._start.files.name}: {self.error or 'unloaded'}")

    def order(self, orders: pipe.Orders) -> None:
        self._orders = replace(orders, leaving=orders.leaving or self._orders.leaving)
        if self._worker:
            self._worker.send(self._orders)

    async def retire(self, patience: float) -> None:
        """Let running replies move or finish, then end the worker."""
        self.order(replace(self._orders, leaving=True))
        try:
            if self.ready:
                await asyncio.wait([self._task], timeout=patience)
        finally:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _keep(self) -> None:
        delay = _FIRST_DELAY
        while True:
            born = time.monotonic()
            try:
                self.error = await self._live()
            except OSError as error:
                self.error = f"its worker cannot be started: {error.strerror}"
            finally:
                self._worker, self.ready, self._busy = None, None, False
                self._changed()
            if self._orders.leaving or not self._has_served.is_set():
                return
            if time.monotonic() - born > _HEALTHY_SECONDS:
                delay = _FIRST_DELAY
            log.error("%s: %s; restarting in %g s", self._start.files.name, self.error, delay)
            await asyncio.sleep(delay)
            delay = min(delay * 2, _LONGEST_DELAY)

    async def _live(self) -> str:
        async with spawn_worker(self._start, self._patience) as worker:
            self._worker = worker
            worker.send(self._orders)
            async for message in worker.news():
                if isinstance(message, pipe.Pulse):
                    self._note(message)
                    continue
                self.ready, self.error, self.last_used = message, "", time.monotonic()
                self._has_served.set()
                self._changed()
            return await worker.cause_of_death()

    def _note(self, pulse: pipe.Pulse) -> None:
        self._busy = bool(pulse.load.running or pulse.load.waiting)
        if self._busy or pulse.load.steps != self._steps:
            self._steps, self.last_used = pulse.load.steps, time.monotonic()
        if pulse.refusal != self.error:
            self.error = pulse.refusal
            self._changed()
