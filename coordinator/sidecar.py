"""Child processes for work that would stall the replies that a coordinator streams.

Parsing a web page or highlighting code takes libraries of tens of megabytes, and can take any
time. A thread would share the GIL, keep the memory and could not be stopped; a child is killed.
"""

import asyncio
import importlib
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

_IDLE_SECONDS = 60.0
_LENGTH_BYTES = 4


class JobError(Exception):
    """A job cannot be done. Raised in a child, it is raised again in the coordinator."""


class Sidecars:
    """Calls the functions of `module`, which only the children import, `size` at a time."""

    def __init__(self, module: str, size: int, idle_seconds: float = _IDLE_SECONDS) -> None:
        self._module = module
        self._places = asyncio.Semaphore(size)
        self._idle_seconds = idle_seconds
        self._idle: dict[_Child, asyncio.TimerHandle] = {}

    async def call(self, function: str, *arguments: Any, gives: type[T], seconds: float) -> T:
        """Raises JobError, or TimeoutError after `seconds`, which include the wait for a child."""
        async with asyncio.timeout(seconds), self._places:
            child = self._take()
            try:
                problem, value = await child.ask(function, arguments)
            except BaseException:
                child.stop()
                raise
            loop = asyncio.get_running_loop()
            self._idle[child] = loop.call_later(self._idle_seconds, self._retire, child)
        if problem is not None:
            raise JobError(problem)
        return msgspec.convert(value, gives)

    def _take(self) -> "_Child":
        while self._idle:
            child, timer = self._idle.popitem()
            timer.cancel()
            if child.process.poll() is None:
                return child
            child.stop()
        return _Child(self._module)

    def _retire(self, child: "_Child") -> None:
        del self._idle[child]
        child.stop()


class _Child:
    def __init__(self, module: str) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            # -P: a file in the working directory must not pass for a library.
            command = [sys.executable, "-P", "-Wignore", "-m", __name__, module]
            self.process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL
            )

    async def ask(self, function: str, arguments: tuple[Any, ...]) -> tuple[str | None, Any]:
        loop = asyncio.get_running_loop()
        try:
            await loop.sock_sendall(self._socket, _framed((function, arguments)))
            length = int.from_bytes(await self._receive(_LENGTH_BYTES))
            return msgspec.msgpack.decode(await self._receive(length), type=tuple[str | None, Any])
        except OSError:
            raise JobError("The process that did this work crashed.") from None

    async def _receive(self, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length:
            piece = await asyncio.get_running_loop().sock_recv(self._socket, length - len(data))
            if not piece:
                raise ConnectionResetError
            data += piece
        return data

    def stop(self) -> None:
        self._socket.close()
        self.process.kill()
        asyncio.get_running_loop().run_in_executor(None, self.process.wait)


def _framed(value: object) -> bytes:
    data = msgspec.msgpack.encode(value)
    return len(data).to_bytes(_LENGTH_BYTES) + data


def serve(module_name: str) -> None:
    """A child's life, which ends with its socket, and so with the coordinator's."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group
    module = importlib.import_module(module_name)
    link = socket.socket(fileno=0)
    with suppress(ConnectionError), link, link.makefile("rb") as requests:
        while length := int.from_bytes(requests.read(_LENGTH_BYTES)):
            function, arguments = msgspec.msgpack.decode(requests.read(length))
            try:
                answer = _framed((None, getattr(module, function)(*arguments)))
            except JobError as error:
                answer = _framed((str(error), None))
            link.sendall(answer)


if __name__ == "__main__":
    # By its own name, so that JobError is the class that jobs raise.
    importlib.import_module("coordinator.sidecar").serve(sys.argv[1])
