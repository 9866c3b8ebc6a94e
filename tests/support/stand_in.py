"""A worker on real gRPC that follows a script, while a blocking client library asks it."""

import queue
import secrets
import threading
from contextlib import suppress

import grpc

from tests.support.processes import wait_for
from tutti_proto import generation_pb2 as pb
from tutti_proto.cluster_pb2 import Load, ModelInfo, WorkerHello, WorkerReport
from tutti_proto.cluster_pb2_grpc import ClusterStub
from tutti_proto.transport import PROTOCOL_KEY, PROTOCOL_VERSION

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


class StandIn:
    """Answers each request with `script`: updates to send, and functions to call in between."""

    def __init__(self, coordinator, node="mini", **model):
        defaults = {"name": f"m-{secrets.token_hex(4)}", "context": 4096, "reasons": True}
        info = ModelInfo(**defaults | {"toggleable": True, "vocabulary_hash": "v"} | model)
        self.model = info.name
        self.script = [ACCEPT, say(content="Hi."), finish()]
        self.requests, self.cancels = [], []
        self._reports = queue.SimpleQueue()
        hello = WorkerHello(node=node, instance=node, engine="llamacpp", model=info, slots=64)
        self._reports.put(WorkerReport(hello=hello, load=Load()))
        self._channel = grpc.insecure_channel(coordinator.address)
        metadata = [(PROTOCOL_KEY, PROTOCOL_VERSION)]
        self._stream = ClusterStub(self._channel).Serve(self._outgoing(), metadata=metadata)
        self._stream.initial_metadata()  # comes once the coordinator has admitted it
        threading.Thread(target=self._listen, daemon=True).start()

    def wait_for_requests(self, count=1):
        wait_for(lambda: len(self.requests) >= count, "a request to reach the worker")

    def wait_until_all_cancelled(self):
        wait_for(lambda: set(self.cancels) == {r.id for r in self.requests}, "the cancels")

    def die(self):
        self._reports.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.die()
        self._channel.close()

    def _outgoing(self):
        while True:
            try:
                report = self._reports.get(timeout=0.25)
            except queue.Empty:
                report = WorkerReport(load=Load())
            if report is None:
                return
            yield report

    def _listen(self):
        with suppress(grpc.RpcError):
            for command in self._stream:
                self.cancels += command.cancels
                for request in command.requests:
                    self.requests.append(request)
                    threading.Thread(target=self._play, args=[request], daemon=True).start()

    def _play(self, request):
        for step in self.script:
            if callable(step):
                step()
            else:
                report = WorkerReport(updates=[step])
                report.updates[0].id = request.id
                self._reports.put(report)
