"""The coordinator between a source's and a target's real gRPC streams."""

import asyncio
from contextlib import asynccontextmanager, suppress

import grpc
import pytest

from coordinator.cluster import relay
from coordinator.cluster.service import Service
from runner.node.endpoint import Endpoint
from tests.support.cluster import until, with_cluster
from tutti_proto.cluster_pb2_grpc import ClusterStub, add_ClusterServicer_to_server
from tutti_proto.transfer_pb2 import CacheChunk, CachePeer, FetchRequest
from tutti_proto.transfers import CHUNK_BYTES, TRANSFER_KEY

CHUNK = CacheChunk(data=bytes(CHUNK_BYTES))


class Transfer:
    """A request on `mac` that `box` is to prefill."""

    def __init__(self, cluster, channels):
        self._cluster, self._metadata = cluster, Endpoint("").metadata
        self._fetcher, self._supplier = map(ClusterStub, channels)

    async def start(self):
        self.box = await self._cluster.worker("box", cache={"role": 1})
        self.mac = await self._cluster.worker("mac", cache={}, load={"prefill_speed": 10})
        self.chat = self._cluster.chat("text" * 2000)
        self.request = await self.mac.accept()

    def fetch(self, **fields):
        fields = {"node": "mac", "model": "m", "request": self.request.id, "tokens": [1]} | fields
        return self._fetcher.Fetch(FetchRequest(**fields), metadata=self._metadata)

    def supply(self, export):
        return self._supplier.Supply(metadata=(*self._metadata, (TRANSFER_KEY, export.transfer_id)))


@asynccontextmanager
async def transfer_in(cluster):
    endpoint = Endpoint(cluster.address)
    async with endpoint.async_channel() as one, endpoint.async_channel() as other:
        transfer = Transfer(cluster, (one, other))
        await transfer.start()
        yield transfer


async def error_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        async for _ in call:
            pass
    return caught.value.details()


@with_cluster()
async def test_a_target_that_stops_reading_holds_up_its_source_and_no_reply(cluster):
    async with transfer_in(cluster) as transfer:
        fetch, total = transfer.fetch(), 256
        supply, written = transfer.supply(await transfer.box.exports.get()), 0

        async def write():
            nonlocal written
            for written in range(1, total + 1):  # noqa: B007
                await supply.write(CHUNK)
            await supply.write(CacheChunk(done=True))

        writing, before = asyncio.create_task(write()), -1
        while written != before:
            before = written
            await asyncio.sleep(0.3)
        assert written * CHUNK_BYTES < 48 << 20, "the three ends' buffers together"

        chat = cluster.chat()
        await transfer.mac.answer()
        assert (await chat).content == "Hi"
        assert sum([len(chunk.data) async for chunk in fetch]) == total * CHUNK_BYTES
        await writing
        assert await cluster.metric("cache_transfer_bytes_total") == total * CHUNK_BYTES


@with_cluster()
async def test_the_salt_and_the_source_are_the_requests_whatever_the_target_says(cluster):
    async with transfer_in(cluster) as transfer:
        calls = [transfer.fetch(cache_salt="another key", peer=CachePeer(node="mac"))]
        export = await transfer.box.exports.get()
        assert (export.cache_salt, export.peer) == ("local", transfer.request.cache_peer)
        calls += [transfer.fetch(cache_salt="local", request=0, peer=export.peer)]
        assert (await transfer.box.exports.get()).cache_salt == ""


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"request": 1 << 60}, "no such request"),
        ({"node": "box"}, "no such request"),
        ({"model": "other"}, "not in the cluster"),
        ({"request": 0, "peer": CachePeer(node="box", worker="earlier")}, "has left"),
        ({"tokens": []}, "does not fit"),
    ],
)
@with_cluster()
async def test_a_fetch_that_nothing_called_for_is_refused(cluster, fields, reason):
    async with transfer_in(cluster) as transfer:
        assert reason in await error_of(transfer.fetch(**fields))
        assert transfer.box.exports.empty()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda transfer, supply: transfer.box.die(), "left"),
        (lambda transfer, supply: supply.done_writing(), "cut"),
        (lambda transfer, supply: supply.write(CacheChunk(data=bytes(1 << 20))), "too large"),
    ],
)
@with_cluster()
async def test_a_failing_source_ends_the_fetch(cluster, fault, reason):
    async with transfer_in(cluster) as transfer:
        fetch = transfer.fetch()
        supply = transfer.supply(await transfer.box.exports.get())
        await supply.write(CHUNK)
        await fault(transfer, supply)
        assert reason in await error_of(fetch)


@with_cluster(stall_timeout=1)
async def test_a_source_that_falls_silent_ends_the_fetch(cluster):
    async with transfer_in(cluster) as transfer:
        fetch = transfer.fetch()
        supply = transfer.supply(await transfer.box.exports.get())
        with suppress(asyncio.InvalidStateError, grpc.RpcError):  # on a busy machine, too late
            await supply.write(CHUNK)
        assert "no progress" in await error_of(fetch)


@with_cluster()
async def test_a_cancelled_fetch_ends_the_supply_and_makes_room(cluster, monkeypatch):
    monkeypatch.setattr(relay, "MAX_TRANSFERS", 1)
    async with transfer_in(cluster) as transfer:
        fetch = transfer.fetch()
        supply = transfer.supply(await transfer.box.exports.get())
        await supply.write(CHUNK)
        assert await fetch.read() == CHUNK
        assert "already relaying" in await error_of(transfer.fetch())
        fetch.cancel()
        await until(supply.done)
        fetch = transfer.fetch()
        await transfer.box.exports.get()


@with_cluster()
async def test_both_calls_need_the_join_secret(cluster):
    server = grpc.aio.server()
    add_ClusterServicer_to_server(Service("secret", None, None, None), server)
    endpoint = Endpoint(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", secret="wrong")
    await server.start()
    async with endpoint.async_channel() as channel:
        stub, metadata = ClusterStub(channel), endpoint.metadata
        for call in (stub.Fetch(FetchRequest(), metadata=metadata), stub.Supply(metadata=metadata)):
            assert await call.code() is grpc.StatusCode.UNAUTHENTICATED
    await server.stop(0)
