"""Passes a prompt's cache from one worker's Supply call to another's Fetch call.

A chunk is read only when the last has been written, so a slow target slows its source, and each
transfer holds one chunk and gRPC's flow-control window here.
"""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import Any

import grpc

from coordinator.cluster.members import Worker
from coordinator.cluster.registry import Registry
from coordinator.metrics import Metrics
from tutti_proto.transfer_pb2 import FetchRequest
from tutti_proto.transfers import CHUNK_BYTES

Context = grpc.aio.ServicerContext[Any, Any]

MAX_TRANSFERS = 64
_DIAL_SECONDS = 10.0


class RelayError(Exception):
    """Its text goes to the target, which prefills instead."""


@dataclass
class _Transfer:
    supplier: asyncio.Future[Context] = field(default_factory=asyncio.Future)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class CacheRelay:
    def __init__(self, registry: Registry, metrics: Metrics, stall_timeout: float) -> None:
        self._registry = registry
        self._metrics = metrics
        self._stall_timeout = stall_timeout
        self._transfers: dict[str, _Transfer] = {}  # by transfer_id

    async def fetch(self, fetch: FetchRequest, context: Context) -> None:
        """Raises RelayError."""
        source, target = self._authorize(fetch)
        if len(self._transfers) >= MAX_TRANSFERS:
            raise RelayError(f"the coordinator is already relaying {MAX_TRANSFERS} transfers")
        fetch.transfer_id = secrets.token_hex(16)
        transfer = self._transfers[fetch.transfer_id] = _Transfer()
        source.export(fetch)
        copying = asyncio.create_task(self._copy(transfer, context, fetch))
        try:
            ends: list[asyncio.Future[Any]] = [copying, source.closed, target.closed]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if problem := copying.result() if copying.done() else "a worker left":
                raise RelayError(problem)
        finally:
            copying.cancel()
            transfer.ended.set()
            del self._transfers[fetch.transfer_id]

    async def supply(self, transfer_id: str, context: Context) -> None:
        transfer = self._transfers.get(transfer_id)
        if transfer and not transfer.supplier.done():
            transfer.supplier.set_result(context)
            await transfer.ended.wait()

    def _authorize(self, fetch: FetchRequest) -> tuple[Worker, Worker]:
        """The salt and the source are those of the request that the target has, not its choice."""
        pool = self._registry.pools.get(fetch.model)
        target = pool.workers.get(fetch.node) if pool else None
        if not (pool and target):
            raise RelayError("the target is not in the cluster")
        fetch.cache_salt = ""
        if fetch.request:
            if fetch.request not in target.fetching:
                raise RelayError("no such request is waiting for a cache")
            request = target.assigned[fetch.request].request
            fetch.cache_salt = request.cache_salt
            fetch.peer.CopyFrom(request.cache_peer)
        if (source := pool.source(fetch.peer)) is None:
            raise RelayError("the source has left")
        if not 0 < len(fetch.tokens) <= target.context:
            raise RelayError("the prompt does not fit the target's context")
        return source, target

    async def _copy(self, transfer: _Transfer, target: Context, fetch: FetchRequest) -> str:
        """Returns what went wrong, if anything did."""
        relayed = self._metrics.transfer_bytes.labels(fetch.model)
        try:
            source = await asyncio.wait_for(transfer.supplier, _DIAL_SECONDS)
            while True:
                async with asyncio.timeout(self._stall_timeout):
                    if (chunk := await source.read()) is grpc.aio.EOF:
                        return "the source's stream was cut"
                    if (size := len(chunk.data)) > CHUNK_BYTES:
                        return "a chunk is too large"
                    await target.write(chunk)
                relayed.inc(size if fetch.request else 0)
                if chunk.done or chunk.error:
                    return ""
        except TimeoutError:
            return "it made no progress"
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            return "a connection ended"
