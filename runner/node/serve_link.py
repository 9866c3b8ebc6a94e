"""A worker's stream to one coordinator, which carries all requests between them."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from queue import Empty, SimpleQueue

import grpc

from runner.generation.engine_core import EngineCore
from runner.node.endpoint import Endpoint, refusal_in
from runner.node.transfer import Transfers
from tutti_proto.cluster_pb2 import WorkerCommand, WorkerHello, WorkerReport
from tutti_proto.cluster_pb2_grpc import ClusterStub
from tutti_proto.generation_pb2 import TASK_RENDER, Update
from tutti_proto.transfer_pb2 import TransferReport
from tutti_proto.transport import HEARTBEAT_SECONDS, batches

log = logging.getLogger(__name__)

_REDIAL_SECONDS = 0.25
_REFUSED_SECONDS = 3.0


class OutputQueue:
    """The updates of one connection. A new connection never sees an old one's."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[list[Update]] = SimpleQueue()
        self._transfers: SimpleQueue[TransferReport] = SimpleQueue()
        self._closed = False

    def __call__(self, updates: list[Update]) -> None:
        self._queue.put(updates)

    def report_transfer(self, report: TransferReport) -> None:
        self._transfers.put(report)
        self._queue.put([])

    def close(self) -> None:
        self._closed = True
        self._queue.put([])

    def reports(self, hello: WorkerHello, core: EngineCore) -> Iterator[WorkerReport]:
        reported = core.load()
        yield WorkerReport(hello=hello, load=reported)
        due = time.monotonic() + HEARTBEAT_SECONDS
        while not (self._closed and self._queue.empty()):
            *full, updates = batches(self._take(due - time.monotonic()))
            for update in itertools.chain(*full, updates):
                if update.HasField("failure"):  # perhaps in place of one that was too large
                    core.cancel(self, update.id)
            yield from (WorkerReport(updates=batch) for batch in full)
            load = core.load()
            while not self._transfers.empty():  # with the load, since a probe measures its speeds
                yield WorkerReport(transfers=[self._transfers.get()], load=core.load())
            changed = (load.running, load.waiting) != (reported.running, reported.waiting)
            if changed or not updates or time.monotonic() >= due:
                reported, due = load, time.monotonic() + HEARTBEAT_SECONDS
                yield WorkerReport(updates=updates, load=load)
            else:
                yield WorkerReport(updates=updates)

    def _take(self, timeout: float) -> list[Update]:
        try:
            updates = [*self._queue.get(timeout=max(timeout, 0))]
        except Empty:
            return []
        while not self._queue.empty():
            updates += self._queue.get()
        return updates


class ServeLink:
    """Dials until it is closed."""

    def __init__(
        self,
        endpoint: Endpoint,
        hello: WorkerHello,
        core: EngineCore,
        transfers: Transfers | None,
        keep_alive: Callable[[float], None],
    ) -> None:
        self.refusal = ""
        self.requests = 0  # received so far
        self.lingers = False  # other workers have yet to fetch caches from this one
        self._transfers = transfers
        self._keep_alive = keep_alive
        self._endpoint = endpoint
        self._hello = hello
        self._core = core
        self._output = OutputQueue()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._dial, daemon=True)
        self._thread.start()

    def report_load(self) -> None:
        self._output([])

    def close(self) -> None:
        """What is already queued is still delivered."""
        self._closed.set()
        self._output.close()

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _dial(self) -> None:
        while True:
            output = self._output = OutputQueue()
            if self._closed.is_set():
                return
            refusal = self._serve(output)
            if refusal and refusal != self.refusal:
                log.error("%s refuses this model: %s", self._endpoint.address, refusal)
            self.refusal = refusal
            self._closed.wait(_REFUSED_SECONDS if refusal else _REDIAL_SECONDS)

    def _serve(self, output: OutputQueue) -> str:
        core = self._core
        try:
            with self._endpoint.channel() as channel:
                commands = ClusterStub(channel).Serve(
                    output.reports(self._hello, core), metadata=self._endpoint.metadata
                )
                for command in commands:
                    self.refusal = ""
                    self._execute(command, output)
        except grpc.RpcError as error:
            return refusal_in(error) or ""
        finally:
            output.close()
            core.cancel_all(output)
            self.lingers = False
        return ""

    def _execute(self, command: WorkerCommand, output: OutputQueue) -> None:
        core, transfers, endpoint = self._core, self._transfers, self._endpoint
        if command.HasField("linger"):  # before the cancels, which may leave the worker idle
            self.lingers = command.linger
        self.requests += len(command.requests)
        fetch = transfers and partial(transfers.receiver.fetch, endpoint, output.report_transfer)
        for request in command.requests:
            core.submit(request, output, fetch)
            # After that, so that no heartbeat shows the worker idle with a keep-alive of 0.
            if request.HasField("keep_alive") and request.task != TASK_RENDER:
                self._keep_alive(request.keep_alive)
        for request_id in command.cancels:
            core.cancel(output, request_id)
        if transfers:
            for export in command.exports:
                transfers.sender.export(endpoint, export)
            for peer in command.probes:
                probe = transfers.receiver.probe(endpoint, peer)
                probe.add_done_callback(lambda done: output.report_transfer(done.result()))
