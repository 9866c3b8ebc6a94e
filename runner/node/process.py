"""One life of a worker process, as its supervisor sees it."""

import asyncio
import logging
import pickle
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from runner.engines import worker_environment
from runner.node import pipe
from tutti_proto.cluster_pb2 import Load

log = logging.getLogger(__name__)


class WorkerProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        model: str,
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._model = model
        self._failure = ""
        self._load: Load | None = None

    def send(self, message: pipe.Start | pipe.Orders) -> None:
        if not self._writer.is_closing():
            self._writer.write(pipe.pack(message))

    async def news(self) -> AsyncIterator[pipe.Ready | pipe.Pulse]:
        """Ends when the process does."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (size,) = pipe.HEADER.unpack(await self._reader.readexactly(pipe.HEADER.size))
                match message := pickle.loads(await self._reader.readexactly(size)):
                    case pipe.Logged(level, text, fields):
                        log.log(
                            level, "%s", text, extra={"fields": {"model": self._model} | fields}
                        )
                    case pipe.Failed(reason):
                        self._failure = reason
                    case pipe.Pulse(load):
                        self._load = load
                        yield message
                    case _:
                        yield message

    async def cause_of_death(self) -> str:
        status = await self._process.wait()
        if self._failure:
            return self._failure
        if status == -signal.SIGKILL:
            return "its worker was killed; if memory ran out, lower --context or --cache-memory"
        ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"its worker ended ({ending})"

    async def kill_if_hung(self, patience: float) -> None:
        """Counts ticks rather than reading a clock, so that a machine's sleep is no hang."""
        seen, stuck = self._load, 0.0
        while stuck < patience:
            await asyncio.sleep(pipe.PULSE_SECONDS)
            load = self._load
            frozen = load is not None and load is seen
            stalled = load and seen and load.running and load.steps == seen.steps
            seen, stuck = load, stuck + pipe.PULSE_SECONDS if frozen or stalled else 0.0
        self._failure = f"its worker made no progress for {patience:g} s (see --stall-timeout)"
        self._process.kill()


@asynccontextmanager
async def spawn_worker(start: pipe.Start, patience: float) -> AsyncIterator[WorkerProcess]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "runner.node", str(theirs.fileno())),
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=worker_environment(start.engine),
        )
    reader, writer = await asyncio.open_connection(sock=ours)
    worker = WorkerProcess(process, reader, writer, start.files.name)
    watchdog = asyncio.create_task(worker.kill_if_hung(patience))
    try:
        worker.send(start)
        yield worker
    finally:
        watchdog.cancel()
        writer.close()
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
