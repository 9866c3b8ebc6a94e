"""Fake workers and nodes on real gRPC streams, which send only what a test tells them to."""

import asyncio
import inspect
import queue
import secrets
import threading
from contextlib import suppress
from functools import partial

import grpc

from runner.node.endpoint import Endpoint
from tests.support.processes import TIMEOUT, wait_for
from tutti_proto import cluster_pb2 as wire
from tutti_proto import generation_pb2 as pb
from tutti_proto.cluster_pb2_grpc import ClusterStub
from tutti_proto.revisions import REVISION
from tutti_proto.transfer_pb2 import TRANSFER_OUTCOME_DONE, CacheInfo, TransferReport
from tutti_proto.transport import HEARTBEAT_SECONDS, PROTOCOL_KEY, PROTOCOL_VERSION

PROMPT = [7, 8, 9]


class FakePeer:
    """`ended` is set to the stream's status and reason."""

    def __init__(self, address, method, metadata=None):
        endpoint = Endpoint(address)
        self._channel = endpoint.async_channel()
        stub = getattr(ClusterStub(self._channel), method)
        self._unsent = asyncio.Queue()
        self._call = stub(self._reports(), metadata=metadata or endpoint.metadata)
        self.ended = asyncio.get_running_loop().create_future()
        self._tasks = [asyncio.create_task(self._listen())]

    def send(self, report):
        self._unsent.put_nowait(report)

    async def _reports(self):
        while report := await self._unsent.get():
            yield report

    async def _listen(self):
        try:
            async for command in self._call:
                self._receive(command)
            self.ended.set_result((grpc.StatusCode.OK, ""))
        except grpc.RpcError as error:
            self.ended.set_result((error.code(), error.details()))

    async def die(self):
        """End the stream cleanly, as a kill does, after all that has been said."""
        self.send(None)
        await self.ended

    async def close(self):
        for task in self._tasks:
            task.cancel()
        await self._channel.close()


class FakeWorker(FakePeer):
    def __init__(
        self, address, name, *, model="m", slots=4, instance=None, metadata=None, load=None, **info
    ):
        super().__init__(address, "Serve", metadata)
        self.name, self.commands = name, []
        size, prefixes = info.pop("vocabulary", (0, {}))
        stated = {"revision": info.pop("revision", REVISION)} | info.pop("hello", {})
        self.cache = None  # unless it offers transfers
        if (cache := info.pop("cache", None)) is not None:
            self.cache = CacheInfo(**{"worker": secrets.token_hex(4), "layout": 1} | cache)
        self.probes, self.exports = asyncio.Queue(), asyncio.Queue()
        self.load = wire.Load(**load or {})
        self.sends_heartbeats = True
        self.requests, self.cancels = asyncio.Queue(), asyncio.Queue()
        self.model = wire.ModelInfo(**{"context": 4096, "vocabulary_hash": "v"} | info)
        self.model.name = model
        hello = wire.WorkerHello(
            node=name, instance=instance or name, engine="fake", model=self.model, slots=slots
        )
        hello.MergeFrom(wire.WorkerHello(vocabulary_size=size, cache=self.cache, **stated))
        hello.vocabulary_prefix_hashes.update(prefixes)
        self.send(wire.WorkerReport(hello=hello, load=self.load))
        self._tasks.append(asyncio.create_task(self._heartbeat()))

    def _receive(self, command):
        self.commands.append(command)
        for request in command.requests:
            self.requests.put_nowait(request)
        for request_id in command.cancels:
            self.cancels.put_nowait(request_id)
        for peer in command.probes:
            self.probes.put_nowait(peer)
        for export in command.exports:
            self.exports.put_nowait(export)

    async def _heartbeat(self):
        await self._call.initial_metadata()
        while self.sends_heartbeats and not self._call.done():
            self.report()
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def report(self, **load):
        for field, value in load.items():
            setattr(self.load, field, value)
        self.send(wire.WorkerReport(load=self.load))

    def report_transfer(self, peer, **fields):
        report = TransferReport(peer=peer, outcome=TRANSFER_OUTCOME_DONE, **fields)
        self.send(wire.WorkerReport(transfers=[report]))

    def say(self, request, **fields):
        self.send(wire.WorkerReport(updates=[pb.Update(id=request.id, **fields)]))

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


class FakeNode(FakePeer):
    def __init__(self, address, name, *, instance=None, metadata=None, **report):
        super().__init__(address, "Control", metadata)
        self.state = wire.NodeReport(
            name=name, instance=instance or name, **{"engine": "fake"} | report
        )
        self.commands = asyncio.Queue()
        self.peers = None
        self.report()

    def _receive(self, command):
        if command.HasField("welcome"):
            self.peers = list(command.welcome.peers)
        else:
            self.commands.put_nowait(command)

    def report(self, *results):
        report = wire.NodeReport(results=results)
        report.MergeFrom(self.state)
        self.send(report)

    def send_result(self, command, **result):
        self.report(wire.CommandResult(id=command.id, **result))


def offer(model="m", **fields):
    return wire.Offer(model=wire.ModelInfo(name=model, context=4096), **{"fits": True} | fields)


class BackgroundWorkers:
    """Use it in `with`. Its fakes' methods are called plainly, and block until they are done."""

    def __init__(self, coordinator):
        self._coordinator = coordinator
        self._loop = asyncio.new_event_loop()
        self._fakes = []

    def do(self, function, *arguments, **options):
        async def run():
            result = function(*arguments, **options)
            return await result if inspect.isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result(TIMEOUT)

    def worker(self, name, model="m", **options):
        worker = self._start(FakeWorker, name, model=model, **options)
        wait_for(lambda: model in self._coordinator.nodes().get(name, {}).get("models", ()), name)
        return worker

    def node(self, name, **report):
        node = self._start(FakeNode, name, **report)
        wait_for(lambda: node.peers is not None, name)
        return node

    def clear(self):
        while self._fakes:
            self.do(self._fakes.pop().close)
        wait_for(lambda: not self._coordinator.nodes(), "the fakes to leave")

    def _start(self, kind, name, **options):
        self._fakes.append(self.do(kind, self._coordinator.address, name, **options))
        return _Blocking(self, self._fakes[-1])

    def __enter__(self):
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.clear()
        self._loop.call_soon_threadsafe(self._loop.stop)


class _Blocking:
    def __init__(self, fakes, fake):
        self._fakes, self._fake = fakes, fake

    def __getattr__(self, name):
        found = getattr(self._fake, name)
        if isinstance(found, asyncio.Queue):
            return partial(self._fakes.do, found.get)
        return partial(self._fakes.do, found) if callable(found) else found


ACCEPT = pb.Update(accepted=pb.Accepted(prompt=range(10), max_tokens=100))


def say(**output):
    return pb.Update(tokens=[1], **output)


def call(name, arguments):
    return say(calls=[pb.ToolCall(name=name, arguments=arguments)])


def finish(reason="STOP", **fields):
    counts = {"completion_tokens": 5, "reasoning_tokens": 2, "cached_tokens": 4}
    return pb.Update(finish=pb.Finish(reason=f"FINISH_REASON_{reason}", **counts | fields))


def fail(kind, message, field=""):
    return pb.Update(failure=pb.Failure(kind=f"FAILURE_KIND_{kind}", message=message, field=field))


class ScriptedWorker:
    """Answers each request with `script`: updates to send, and functions to call in between."""

    def __init__(self, coordinator, node="mini", **model):
        defaults = {"name": f"m-{secrets.token_hex(4)}", "context": 4096, "reasons": True}
        revision = model.pop("revision", REVISION)
        info = wire.ModelInfo(**defaults | {"toggleable": True, "vocabulary_hash": "v"} | model)
        self.model = info.name
        self.script = [ACCEPT, say(content="Hi."), finish()]
        self.requests, self.cancels = [], []
        self._hello = wire.WorkerHello(
            node=node, instance=node, engine="llamacpp", model=info, slots=64, revision=revision
        )
        self._died = False
        self._channel = grpc.insecure_channel(coordinator.address)
        threading.Thread(target=self._listen, args=[self._dial()], daemon=True).start()

    def wait_for_requests(self, count=1):
        wait_for(lambda: len(self.requests) >= count, "a request to reach the worker")

    def wait_until_all_cancelled(self):
        wait_for(lambda: set(self.cancels) == {r.id for r in self.requests}, "the cancels")

    def die(self):
        self._died = True
        self._reports.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.die()
        self._channel.close()

    def _dial(self):
        self._reports = queue.SimpleQueue()
        self._reports.put(wire.WorkerReport(hello=self._hello, load=wire.Load()))
        metadata = [(PROTOCOL_KEY, PROTOCOL_VERSION)]
        stream = ClusterStub(self._channel).Serve(self._outgoing(self._reports), metadata=metadata)
        stream.initial_metadata()  # comes once the coordinator has admitted it
        return stream

    def _outgoing(self, reports):
        while True:
            try:
                report = reports.get(timeout=0.25)
            except queue.Empty:
                report = wire.WorkerReport(load=wire.Load())
            if report is None:
                return
            yield report

    def _listen(self, stream):
        # A pause of this process on a busy machine gets it dropped. A real worker dials again too.
        while not stream.done():
            with suppress(grpc.RpcError):
                for command in stream:
                    self._receive(command)
            if self._died:
                return
            stream = self._dial()

    def _receive(self, command):
        self.cancels += command.cancels
        for request in command.requests:
            self.requests.append(request)
            threading.Thread(target=self._play, args=[request, self._reports], daemon=True).start()

    def _play(self, request, reports):
        for step in self.script:
            if callable(step):
                step()
            else:
                report = wire.WorkerReport(updates=[step])
                report.updates[0].id = request.id
                reports.put(report)
