"""The coordinator's end of one gRPC stream."""

import asyncio
from collections import deque
from typing import Generic, TypeVar

Command = TypeVar("Command")


class Link(Generic[Command]):
    def __init__(self) -> None:
        self.unsent: deque[Command] = deque()
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._ready = asyncio.Event()

    def send(self, command: Command) -> None:
        self.unsent.append(command)
        self._ready.set()

    async def next_command(self) -> Command:
        while not self.unsent:
            self._ready.clear()
            await self._ready.wait()
        return self.unsent.popleft()

    def close(self, reason: str) -> None:
        """End the stream, telling the other side why."""
        if not self.closed.done():
            self.closed.set_result(reason)
