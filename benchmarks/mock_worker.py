"""Workers without a model, which join a real coordinator over gRPC.

python -m benchmarks.mock_worker --join 127.0.0.1:50051 --nodes 4 --slots 256
"""

import asyncio
import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click
import grpc
import uvloop

from benchmarks.mock_engine import MockEngine, Pace
from runner.node.endpoint import Endpoint
from tests.support.processes import Process
from tutti_proto import cluster_pb2 as wire
from tutti_proto.cluster_pb2_grpc import ClusterStub
from tutti_proto.generation_pb2 import Update
from tutti_proto.transport import HEARTBEAT_SECONDS

MODEL = "mock"


class MockWorker:
    def __init__(self, name: str, pace: Pace, model: str = MODEL) -> None:
        info = wire.ModelInfo(name=model, vocabulary_hash="mock", context=1 << 17)
        self._hello = wire.WorkerHello(
            node=name, instance=name, engine="mock", model=info, slots=pace.slots
        )
        self._engine = MockEngine(pace, self._post)
        self._updates: list[Update] = []
        self._changed = asyncio.Event()

    async def serve(self, address: str) -> None:
        """Returns when the coordinator has gone."""
        endpoint = Endpoint(address)
        async with endpoint.async_channel() as channel:
            call = ClusterStub(channel).Serve(metadata=endpoint.metadata, wait_for_ready=True)
            work = (self._engine.run(), self._report(call), self._heartbeat())
            tasks = [asyncio.create_task(each) for each in work]
            try:
                with suppress(grpc.RpcError):
                    async for command in call:
                        for request in command.requests:
                            self._engine.submit(request)
                        for request_id in command.cancels:
                            self._engine.cancel(request_id)
            finally:
                for task in tasks:
                    task.cancel()

    def _post(self, updates: list[Update]) -> None:
        self._updates += updates
        self._changed.set()

    async def _heartbeat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._changed.set()

    async def _report(self, call: Any) -> None:
        reported, due = self._engine.load(), 0.0
        await call.write(wire.WorkerReport(hello=self._hello, load=reported))
        while True:
            await self._changed.wait()
            self._changed.clear()
            report, self._updates = wire.WorkerReport(updates=self._updates), []
            load, now = self._engine.load(), time.monotonic()
            if now >= due or (load.running, load.waiting) != (reported.running, reported.waiting):
                reported, due = load, now + HEARTBEAT_SECONDS / 2
                report.load.CopyFrom(load)
            await call.write(report)


@contextmanager
def mock_nodes(coordinator: Any, nodes: int, slots: int, decode_speed: float) -> Iterator[None]:
    """Run mock workers in a process of their own, for a `tests.support` Coordinator."""
    flags = ("--nodes", nodes, "--slots", slots, "--decode-speed", decode_speed)
    root = {"PYTHONPATH": __file__.rsplit("/", 2)[0]}
    command = ("-m", "benchmarks.mock_worker", "--join", coordinator.address, *flags)
    with Process("python", *command, env=root) as process:
        process.wait_for(lambda: len(coordinator.nodes()) == nodes, "the mock workers")
        yield


@click.command(help=__doc__)
@click.option("--join", default="127.0.0.1:50051")
@click.option("--nodes", default=1)
@click.option("--slots", default=Pace.slots)
@click.option("--decode-speed", default=Pace.decode_speed, help="Tokens a second of each reply.")
def main(join: str, nodes: int, slots: int, decode_speed: float) -> None:
    async def serve() -> None:
        workers = [MockWorker(f"mock-{n}", Pace(slots, decode_speed)) for n in range(nodes)]
        gc.freeze()
        await asyncio.gather(*(worker.serve(join) for worker in workers))

    uvloop.run(serve())


if __name__ == "__main__":
    main()
