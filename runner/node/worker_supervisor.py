"""Runs one model's worker process, and restarts it when it dies or hangs."""

import asyncio
import json
import logging
import math
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

from runner.errors import RunnerError
from runner.models.progress import Progress, show_progress
from runner.node import messages
from runner.node.launcher import WorkerLauncher
from runner.node.messages import HEARTBEAT_SECONDS, DesiredState, WorkerConfig
from runner.node.tasks import in_background, running
from tutti_proto.ipc import Child

log = logging.getLogger(__name__)

_FIRST_BACKOFF, _MAX_BACKOFF = 0.5, 30.0
_HEALTHY_SECONDS = 60.0  # a worker that ran this long is not in a crash loop


class Unloaded(RunnerError):
    """A worker was stopped before it had loaded."""


class WorkerSupervisor:
    def __init__(
        self,
        launcher: WorkerLauncher,
        config: WorkerConfig,
        desired: DesiredState,
        stall_timeout: float,
        changed: Callable[[], None],
    ) -> None:
        self.config = config
        self.ready: messages.Ready | None = None  # None while the worker starts or restarts
        self.error = ""
        self.last_used = time.monotonic()
        self.keep_alive: float | None = None  # the latest that a request asked for
        self.first_ready = math.inf
        self.load_fraction: float | None = None
        self._launcher = launcher
        self._desired = desired
        self._stall_timeout = stall_timeout
        self._changed = changed
        self._child: Child | None = None
        self._heartbeat: messages.Heartbeat | None = None
        self._failure = ""
        self._progress: Progress | None = None
        self._progress_bar = ExitStack()
        self._sender = ThreadPoolExecutor(1)  # a frozen worker must not block the event loop
        self._has_served = asyncio.Event()
        self._task = asyncio.create_task(self._supervise())

    @property
    def is_stopping(self) -> bool:
        return self._desired.stopping

    @property
    def is_idle(self) -> bool:
        """Not until a heartbeat has had time to show the request that a model was loaded for."""
        settled = time.monotonic() - self.last_used > 1.5 * HEARTBEAT_SECONDS
        return self._has_served.is_set() and settled and not self._is_busy

    @property
    def _is_busy(self) -> bool:
        return bool(self._heartbeat and self._heartbeat.running + self._heartbeat.waiting)

    def seconds_left(self, default: float | None) -> float:
        """Until it has been idle for its keep-alive, or else for `default`. May be infinite."""
        seconds = default if self.keep_alive is None else self.keep_alive
        if seconds is None or not seconds >= 0 or not self._has_served.is_set():
            return math.inf
        if self._is_busy or not (self.is_idle or self.keep_alive == 0):
            return max(seconds, HEARTBEAT_SECONDS)
        return self.last_used + seconds - time.monotonic()

    async def loaded(self) -> None:
        """Wait for the first load. One that fails is not tried again, and raises RunnerError."""
        async with running(self._has_served.wait()) as served:
            await asyncio.wait([served, self._task], return_when=asyncio.FIRST_COMPLETED)
        if not self._has_served.is_set():
            kind = RunnerError if self.error else Unloaded
            raise kind(f"cannot load {self.config.files.name}: {self.error or 'unloaded'}")

    def update(self, desired: DesiredState) -> None:
        self._desired = replace(desired, stopping=desired.stopping or self._desired.stopping)
        if self._child:
            self._sender.submit(self._child.send, self._desired)

    async def stop(self, timeout: float | None) -> None:
        """Let running replies move or finish, then end the worker."""
        self.update(replace(self._desired, stopping=True))
        self._changed()
        try:
            if self.ready:
                await asyncio.wait([self._task], timeout=timeout)
        finally:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _supervise(self) -> None:
        backoff = _FIRST_BACKOFF
        while True:
            started = time.monotonic()
            try:
                self.error = await self._run_worker()
            except OSError as error:
                self.error = f"its worker cannot be started: {error.strerror}"
            finally:
                self._child, self.ready, self._heartbeat, self._failure = None, None, None, ""
                self._changed()
            if self._desired.stopping or not self._has_served.is_set():
                return
            if time.monotonic() - started > _HEALTHY_SECONDS:
                backoff = _FIRST_BACKOFF
            log.error("%s: %s; restarting in %g s", self.config.files.name, self.error, backoff)
            await asyncio.sleep(backoff)
            backoff = min(backoff * 2, _MAX_BACKOFF)

    async def _run_worker(self) -> str:
        """Returns why it ended."""
        child = self._child = self._launcher.take(self.config.engine)
        try:
            self._sender.submit(child.send, self.config)
            self.update(self._desired)
            async with running(self._kill_if_hung(child)):
                with suppress(OSError):
                    while True:
                        self._handle(await in_background(child.receive, messages.WorkerMessage))
        finally:
            self._end_progress()
            status = await in_background(child.kill)
        if self._failure:
            return self._failure
        if status == -signal.SIGKILL:
            return "its worker was killed; if memory ran out, lower --context or --cache-memory"
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"its worker ended ({ending})"

    def _handle(self, message: messages.WorkerMessage) -> None:
        match message:
            case messages.LogEntry(level, content):
                text, fields = json.loads(content)
                log.log(level, text, extra={"fields": {"model": self.config.files.name} | fields})
            case messages.Failed(reason):
                self._failure = reason
            case messages.LoadProgress(done, total):
                bar = show_progress(self.config.files.name)
                self._progress = self._progress or self._progress_bar.enter_context(bar)
                self._progress(done, total, "loading")
                self.load_fraction = done / total
                self._changed()
            case messages.Ready():
                self._end_progress()
                self.first_ready = min(self.first_ready, time.monotonic())
                self.ready, self.error, self.last_used = message, "", time.monotonic()
                self._has_served.set()
                self._changed()
            case messages.Heartbeat(active, waiting, _, requests, refusal, keep_alive):
                if active or waiting or requests != (self._heartbeat or message).requests:
                    self.last_used = time.monotonic()
                self._heartbeat = message
                if keep_alive not in (None, self.keep_alive):
                    self.keep_alive = keep_alive
                    self._changed()
                if refusal != self.error:
                    self.error = refusal
                    self._changed()

    def _end_progress(self) -> None:
        self._progress_bar.close()
        self._progress = self.load_fraction = None

    async def _kill_if_hung(self, child: Child) -> None:
        """Counts ticks rather than reading a clock, so that a machine's sleep is no hang."""
        seen, stuck = self._heartbeat, 0.0
        while stuck < self._stall_timeout:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            latest = self._heartbeat
            frozen = latest is not None and latest is seen
            stalled = latest and seen and latest.running and latest.steps == seen.steps
            seen, stuck = latest, stuck + HEARTBEAT_SECONDS if frozen or stalled else 0.0
        self._failure = f"its worker made no progress for {stuck:g} s (see --stall-timeout)"
        child.process.kill()
