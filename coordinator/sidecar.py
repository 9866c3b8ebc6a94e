"""The former names of `tutti_proto.ipc`."""

from typing import Any, TypeVar

from tutti_proto.ipc import JobError
from tutti_proto.ipc.pool import Pool

__all__ = ["JobError", "Sidecars"]

T = TypeVar("T")


class Sidecars:
    def __init__(self, module: str, size: int) -> None:
        self._pool = Pool(module, size)

    async def call(self, function: str, *arguments: Any, gives: type[T], seconds: float) -> T:
        return await self._pool.call_async(function, *arguments, gives=gives, seconds=seconds)
