"""Workers and nodes on real gRPC streams, which say only what a test tells them to."""

import asyncio

import grpc

from runner.node.endpoint import Endpoint
from tutti_proto import cluster_pb2 as wire
from tutti_proto import generation_pb2 as pb
from tutti_proto.cluster_pb2_grpc import ClusterStub
from tutti_proto.transport import HEARTBEAT_SECONDS

PROMPT = [7, 8, 9]


class Puppet:
    """`ended` is set to the stream's status and reason."""

    def __init__(self, address, method, metadata=None):
        endpoint = Endpoint(address)
        self._channel = endpoint.async_channel()
        stub = getattr(ClusterStub(self._channel), method)
        self._unsent = asyncio.Queue()
        self._call = stub(self._reports(), metadata=metadata or endpoint.metadata)
        self.ended = asyncio.get_running_loop().create_future()
        self._tasks = [asyncio.create_task(self._listen())]

    async def _reports(self):
        while report := await self._unsent.get():
            yield report

    async def _listen(self):
        try:
            async for command in self._call:
                self._hear(command)
            self.ended.set_result((grpc.StatusCode.OK, ""))
        except grpc.RpcError as error:
            self.ended.set_result((error.code(), error.details()))

    async def die(self):
        """End the stream cleanly, as a kill does, after all that has been said."""
        self._unsent.put_nowait(None)
        await self.ended

    async def close(self):
        for task in self._tasks:
            task.cancel()
        await self._channel.close()


class PuppetWorker(Puppet):
    def __init__(
        self, address, name, *, model="m", slots=4, instance=None, metadata=None, load=None, **info
    ):
        super().__init__(address, "Serve", metadata)
        self.name = name
        self.load = wire.Load(**load or {})
        self.beating = True
        self.requests, self.cancels = asyncio.Queue(), asyncio.Queue()
        self.model = wire.ModelInfo(**{"context": 4096, "vocabulary_hash": "v"} | info)
        self.model.name = model
        hello = wire.WorkerHello(
            node=name, instance=instance or name, engine="puppet", model=self.model, slots=slots
        )
        self._unsent.put_nowait(wire.WorkerReport(hello=hello, load=self.load))
        self._tasks.append(asyncio.create_task(self._beat()))

    def _hear(self, command):
        for request in command.requests:
            self.requests.put_nowait(request)
        for request_id in command.cancels:
            self.cancels.put_nowait(request_id)

    async def _beat(self):
        await self._call.initial_metadata()
        while self.beating and not self._call.done():
            self.report()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def report(self, **load):
        for field, value in load.items():
            setattr(self.load, field, value)
        self._unsent.put_nowait(wire.WorkerReport(load=self.load))

    def say(self, request, **fields):
        self._unsent.put_nowait(wire.WorkerReport(updates=[pb.Update(id=request.id, **fields)]))

    async def accept(self):
        request = await self.requests.get()
        fresh = pb.Accepted(prompt=PROMPT, max_tokens=100, sampling=pb.Sampling(seed=5))
        self.say(request, accepted=request.resume.accepted if request.HasField("resume") else fresh)
        return request

    def finish(self, request, reason=pb.FINISH_REASON_STOP, **counts):
        self.say(request, finish=pb.Finish(reason=reason, **{"completion_tokens": 1} | counts))

    async def answer(self, **output):
        request = await self.accept()
        self.say(request, tokens=[1], **output or {"content": "Hi"})
        self.finish(request)
        return request


class PuppetNode(Puppet):
    def __init__(self, address, name, *, instance=None, metadata=None, **report):
        super().__init__(address, "Control", metadata)
        self.state = wire.NodeReport(
            name=name, instance=instance or name, engine="puppet", **report
        )
        self.commands = asyncio.Queue()
        self.peers = None
        self.report()

    def _hear(self, command):
        if command.HasField("welcome"):
            self.peers = list(command.welcome.peers)
        else:
            self.commands.put_nowait(command)

    def report(self, *results):
        report = wire.NodeReport(results=results)
        report.MergeFrom(self.state)
        self._unsent.put_nowait(report)

    def settle(self, command, **result):
        self.report(wire.CommandResult(id=command.id, **result))


def offer(model="m", **fields):
    return wire.Offer(model=wire.ModelInfo(name=model, context=4096), **{"fits": True} | fields)
