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
from tutti_proto.transfer_pb2 import CacheChunk, FetchRequest
from tutti_proto.transfers import CHUNK_BYTES

Context = grpc.aio.ServicerContext[Any, Any]

MAX_TRANSFERS = 64


class RelayError(Exception):
    """Its text goes to the target, which prefills instead."""


@dataclass
class _Transfer:
    fetch: FetchRequest
    source: Worker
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
        source = self._authorize(fetch)
        if len(self._transfers) >= MAX_TRANSFERS:
            raise RelayError(f"the coordinator is already relaying {MAX_TRANSFERS} transfers")
        fetch.transfer_id = secrets.token_hex(16)
        transfer = self._transfers[fetch.transfer_id] = _Transfer(fetch, source)
        relayed = self._metrics.transfer_bytes.labels(fetch.model)
        source.export(fetch)
        try:
            while True:
                chunk = await self._next_chunk(transfer)
                # Never interrupted, or gRPC could send no status. The target's deadline ends it.
                await context.write(chunk)
                relayed.inc(len(chunk.data) if fetch.request else 0)
                if chunk.done or chunk.error:
                    return
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            raise RelayError("a connection ended") from None
        finally:
            transfer.ended.set()
            del self._transfers[fetch.transfer_id]

    async def supply(self, transfer_id: str, context: Context) -> None:
        transfer = self._transfers.get(transfer_id)
        if transfer and not transfer.supplier.done():
            transfer.supplier.set_result(context)
            await transfer.ended.wait()

    def _authorize(self, fetch: FetchRequest) -> Worker:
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
        return source

    async def _next_chunk(self, transfer: _Transfer) -> CacheChunk:
        reading = asyncio.create_task(self._read(transfer))
        ends: list[asyncio.Future[Any]] = [reading, transfer.source.closed]
        try:
            await asyncio.wait(
                ends, timeout=self._stall_timeout, return_when=asyncio.FIRST_COMPLETED
            )
            if not reading.done():
                left = transfer.source.closed.done()
                raise RelayError("the source has left" if left else "it made no progress")
            return reading.result()
        finally:
            reading.cancel()

    async def _read(self, transfer: _Transfer) -> CacheChunk:
        chunk = await (await transfer.supplier).read()
        if not isinstance(chunk, CacheChunk):
            raise RelayError("the source's stream was cut")
        if len(chunk.data) > CHUNK_BYTES:
            raise RelayError("a chunk is too large")
        return chunk
