"""Child processes for work that is slow, large or foreign.

A thread would share the GIL, keep its memory and could not be stopped; a child is killed.
"""

import asyncio
import signal
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import psutil

from tutti_proto.ipc import Child, Crashed, JobError, LimitExceeded, child_environment

T = TypeVar("T")

_MEMORY_CHECK_SECONDS = 0.02
_MEMORY_PER_REQUEST_BYTE = 32
# Starting a child takes about as long, and a burst of short jobs would start one for each.
_WAIT_FOR_BUSY_SECONDS = 0.1


@dataclass
class _Job:
    function: str
    arguments: tuple[Any, ...]
    gives: Any
    child: Child | None = None  # while it runs
    abandoned: bool = False


class Pool:
    """Calls the functions of `module`, which only the children import, `size` at a time.

    Children start on demand, and end after `idle_seconds` without a job. A job may use
    `cpu_seconds`, and `memory` bytes plus 32 for each byte of its arguments; 0 is no limit.
    Safe from any thread.
    """

    def __init__(
        self,
        module: str,
        size: int,
        *,
        idle_seconds: float = 60,
        cpu_seconds: float = 0,
        memory: int = 0,
        environment: Mapping[str, str] | None = None,
        quiet: bool = False,
    ) -> None:
        self._module = module
        self._idle_seconds = idle_seconds
        self._cpu_seconds = cpu_seconds
        self._memory = memory
        self._environment = environment
        self._quiet = quiet
        self._threads = ThreadPoolExecutor(size, "pool")
        self._lock = threading.Condition()  # guards the next two, and each job's state
        self._busy = 0
        self._idle: dict[Child, threading.Timer] = {}

    def call(
        self, function: str, *arguments: Any, gives: type[T], seconds: float | None = None
    ) -> T:
        """Raises JobError, or TimeoutError after `seconds`, which include the wait for a child."""
        with self._submit(_Job(function, arguments, gives)) as future:
            result: T = future.result(seconds)
        return result

    async def call_async(
        self, function: str, *arguments: Any, gives: type[T], seconds: float | None = None
    ) -> T:
        """As `call`. Cancelling it kills the child."""
        with self._submit(_Job(function, arguments, gives)) as future:
            result: T = await asyncio.wait_for(asyncio.wrap_future(future), seconds)
        return result

    def close(self) -> None:
        """End the idle children now. A later call starts another."""
        for child in list(self._idle):
            self._end_if_idle(child)

    @contextmanager
    def _submit(self, job: _Job) -> Iterator[Future[Any]]:
        future = self._threads.submit(self._run, job)
        try:
            yield future
        finally:
            future.cancel()
            with self._lock:
                job.abandoned = True
                if job.child:
                    job.child.process.kill()

    def _run(self, job: _Job) -> Any:
        child = None
        try:
            child = self._take()
            with self._lock:
                if job.abandoned:
                    return None
                job.child = child
            problem, value = self._exchange(child, job)
        finally:
            self._release(child, job)
        if problem is not None:
            raise JobError(problem)
        return msgspec.convert(value, job.gives)

    def _exchange(self, child: Child, job: _Job) -> Any:
        try:
            sent = child.send((job.function, job.arguments, self._cpu_seconds))
            limit = self._memory + _MEMORY_PER_REQUEST_BYTE * sent
            # Watched from here because macOS does not enforce RLIMIT_AS.
            while self._memory and not child.poll(_MEMORY_CHECK_SECONDS):
                if psutil.Process(child.process.pid).memory_info().rss > limit:
                    child.kill()
                    raise LimitExceeded(f"it needed more than {self._memory >> 20} MiB of memory")
            return child.receive(tuple[str | None, Any])
        except (OSError, psutil.Error):
            if child.kill() == -signal.SIGPROF:
                raise LimitExceeded(f"it ran for more than {self._cpu_seconds:g} seconds") from None
            raise Crashed("The process that did this work crashed.") from None

    def _take(self) -> Child:
        with self._lock:
            self._lock.wait_for(lambda: self._idle or not self._busy, _WAIT_FOR_BUSY_SECONDS)
            self._busy += 1
            while self._idle:
                child, timer = self._idle.popitem()
                timer.cancel()
                if child.process.poll() is None:
                    return child
        environment = self._environment or child_environment()
        return Child("tutti_proto.ipc", self._module, environment=environment, quiet=self._quiet)

    def _release(self, child: Child | None, job: _Job) -> None:
        """There is no child if none could be started."""
        with self._lock:
            job.child, self._busy = None, self._busy - 1
            self._lock.notify()
            if not child:
                return
            if not job.abandoned and child.process.returncode is None:
                timer = threading.Timer(self._idle_seconds, self._end_if_idle, [child])
                self._idle[child], timer.daemon = timer, True
                timer.start()
                return
        child.kill()

    def _end_if_idle(self, child: Child) -> None:
        with self._lock:
            timer = self._idle.pop(child, None)
        if timer:
            timer.cancel()
            child.kill()
