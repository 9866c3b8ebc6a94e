"""The process that holds one model. It lives only as long as its supervisor's pipe."""

import gc
import logging
import os
import pickle
import socket
import threading
import time
import traceback
from typing import Any, NoReturn

from runner.engines import load_engine
from runner.errors import RunnerError
from runner.generation.scheduler import Scheduler
from runner.models.describe import describe
from runner.models.resolve import resolve_profile, within_card
from runner.node import pipe
from runner.node.endpoint import Endpoint
from runner.node.serve_link import ServeLink
from tutti_proto.cluster_pb2 import WorkerHello


class Supervisor(logging.Handler):
    """The other end of the pipe, which also writes this process's log."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._reader = self._socket.makefile("rb")
        self._sending = threading.Lock()

    def receive(self) -> Any:
        try:
            (size,) = pipe.HEADER.unpack(self._reader.read(pipe.HEADER.size))
            return pickle.loads(self._reader.read(size))
        except Exception:
            os._exit(0)

    def send(self, message: object) -> None:
        try:
            with self._sending:
                self._socket.sendall(pipe.pack(message))
        except OSError:
            os._exit(0)

    def emit(self, record: logging.LogRecord) -> None:
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = "".join(traceback.format_exception(record.exc_info[1]))
        self.send(pipe.Logged(record.levelno, record.getMessage(), fields))


class Worker:
    def __init__(self, supervisor: Supervisor, start: pipe.Start) -> None:
        self._supervisor = supervisor
        self._start = start
        self._orders = pipe.Orders()
        self._new_orders = threading.Event()
        self._links: dict[Endpoint, ServeLink] = {}
        # From the very start, so that a supervisor's death also ends a long load.
        threading.Thread(target=self._listen, daemon=True).start()

    def run(self) -> None:
        start = self._start
        profile = resolve_profile(start.files)
        settings = within_card(start.settings, start.files)
        engine = load_engine(start.engine, start.files.path, settings)
        scheduler = Scheduler(engine, profile)
        model = describe(start.files, profile)
        model.context = engine.context
        model.vocabulary_hash = engine.tokenizer.vocabulary_hash
        hello = WorkerHello(
            node=start.node,
            instance=start.instance,
            engine=start.engine,
            model=model,
            slots=engine.slots,
        )
        gc.freeze()  # a full collection over the vocabulary would pause every stream
        self._supervisor.send(pipe.Ready(model, engine.device, engine.slots))
        threading.Thread(target=self._obey, args=(scheduler, hello), daemon=True).start()
        scheduler.run()

    def _listen(self) -> None:
        while True:
            self._orders = self._supervisor.receive()
            self._new_orders.set()

    def _obey(self, scheduler: Scheduler, hello: WorkerHello) -> None:
        while True:
            self._new_orders.clear()
            orders = self._orders
            self._connect(orders, scheduler, hello)
            load = scheduler.load()
            refusals = (link.refusal for link in self._links.values() if link.refusal)
            self._supervisor.send(pipe.Pulse(load, next(refusals, "")))
            if orders.leaving and not load.running and not load.waiting:
                self._leave()
            self._new_orders.wait(0.05 if orders.leaving else pipe.PULSE_SECONDS)

    def _connect(self, orders: pipe.Orders, scheduler: Scheduler, hello: WorkerHello) -> None:
        if scheduler.draining != (draining := orders.draining or orders.leaving):
            scheduler.draining = draining
            for link in self._links.values():
                link.report_load()
        for endpoint in self._links.keys() - orders.coordinators:
            self._links.pop(endpoint).close()
        for endpoint in orders.coordinators - self._links.keys():
            self._links[endpoint] = ServeLink(endpoint, hello, scheduler)

    def _leave(self) -> NoReturn:
        time.sleep(0.05)  # the step that emptied the engine may not have posted its updates yet
        for link in self._links.values():
            link.close()
        for link in self._links.values():
            link.wait(2)
        os._exit(0)


def main(descriptor: int) -> NoReturn:
    supervisor = Supervisor(descriptor)
    start: pipe.Start = supervisor.receive()
    logging.basicConfig(level=logging.WARNING, handlers=[supervisor])
    logging.getLogger("runner").setLevel(start.log_level)
    try:
        Worker(supervisor, start).run()
    except RunnerError as error:
        supervisor.send(pipe.Failed(str(error)))
    except Exception as error:
        logging.getLogger(__name__).exception("the worker failed")
        supervisor.send(pipe.Failed(f"{type(error).__name__}: {error}"))
    os._exit(1)  # native libraries may hang or abort in their exit handlers
