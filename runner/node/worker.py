"""The process that holds one model."""

import gc
import json
import logging
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from queue import Empty
from typing import NoReturn

from runner.engines import load_engine
from runner.errors import RunnerError
from runner.generation.engine_core import EngineCore
from runner.models.resolve import resolve_profile, within_card
from runner.node import messages
from runner.node.cache import open_store
from runner.node.cores import share_cores
from runner.node.endpoint import Endpoint
from runner.node.serve_link import ServeLink
from runner.node.transfer import Transfers, offer_transfers
from tutti_proto.cluster_pb2 import WorkerHello
from tutti_proto.ipc import Parent

_QUIET_SECONDS, _PROGRESS_SECONDS = 1.0, 0.25


class ForwardingHandler(logging.Handler):
    """Sends this process's log to the supervisor, which writes it."""

    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent

    def emit(self, record: logging.LogRecord) -> None:
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = "".join(traceback.format_exception(record.exc_info[1]))
        content = json.dumps([record.getMessage(), fields], default=str)
        self._parent.send(messages.LogEntry(record.levelno, content))


class Connections:
    """Keeps the worker's streams in the state that the supervisor wants, and sends heartbeats."""

    def __init__(
        self, parent: Parent, core: EngineCore, hello: WorkerHello, transfers: Transfers | None
    ) -> None:
        self._transfers = transfers
        self._parent = parent
        self._core = core
        self._hello = hello
        self._links: dict[Endpoint, ServeLink] = {}
        self._keep_alive: deque[float] = deque(maxlen=1)  # the latest, until it is sent
        self._ends_when_idle = False

    def run(self) -> NoReturn:
        desired: messages.DesiredState = self._parent.receive()
        while True:
            self._apply(desired)
            idle = self._send_heartbeat()
            if desired.stopping and idle and not any(link.lingers for link in self._links.values()):
                self._stop()
            with suppress(Empty):
                soon = desired.stopping or self._ends_when_idle
                desired = self._parent.receive(0.05 if soon else messages.HEARTBEAT_SECONDS)

    def _send_heartbeat(self) -> bool:
        """Returns whether the worker is idle."""
        keep_alive = self._keep_alive.pop() if self._keep_alive else None
        if keep_alive is not None:
            self._ends_when_idle = keep_alive == 0
        load = self._core.load()
        refusal = next((link.refusal for link in self._links.values() if link.refusal), "")
        requests = sum(link.requests for link in self._links.values())
        self._parent.send(
            messages.Heartbeat(
                load.running, load.waiting, load.steps, requests, refusal, keep_alive
            )
        )
        return not (load.running or load.waiting)

    def _apply(self, desired: messages.DesiredState) -> None:
        if self._core.draining != (draining := desired.draining or desired.stopping):
            self._core.draining = draining
            for link in self._links.values():
                link.report_load()
        for endpoint in self._links.keys() - desired.coordinators:
            self._links.pop(endpoint).close()
        for endpoint in desired.coordinators - self._links.keys():
            self._links[endpoint] = ServeLink(
                endpoint, self._hello, self._core, self._transfers, self._keep_alive.append
            )

    def _stop(self) -> NoReturn:
        time.sleep(0.05)  # the step that emptied the engine may not have posted its updates yet
        for link in self._links.values():
            link.close()
        for link in self._links.values():
            link.wait(2)
        self._core.stop()
        while True:  # until the engine's thread has saved the caches, and ends the process
            time.sleep(messages.HEARTBEAT_SECONDS)
            self._send_heartbeat()


def serve(parent: Parent, config: messages.WorkerConfig) -> NoReturn:
    files = config.files
    settings = within_card(config.settings, files)
    settings = replace(settings, projector=files.projector, draft=files.draft)
    with ThreadPoolExecutor(1) as beside_the_load:
        resolving = beside_the_load.submit(resolve_profile, files)
        progress = _progress_reporter(parent, config.size_bytes)
        engine = load_engine(config.engine, files.path, settings, progress)
    profile = resolving.result()
    store = open_store(config, engine) if profile.generates else None
    core = EngineCore(engine, profile, store)
    model = files.describe(profile)
    model.context, model.vision = engine.context, engine.vision is not None
    model.vocabulary_hash = engine.tokenizer.vocabulary_hash
    hello = WorkerHello(
        node=config.node,
        instance=config.instance,
        engine=config.engine,
        model=model,
        slots=engine.slots,
        vocabulary_size=engine.tokenizer.vocabulary_size,
        vocabulary_prefix_hashes=engine.tokenizer.vocabulary_prefix_hashes,
        gpu_bytes=engine.capabilities.gpu_bytes,
        memory_bytes=engine.capabilities.memory_bytes,
    )
    core.describe(hello)
    transfers = offer_transfers(hello, config.cache, core, engine, store)
    gc.freeze()  # a full collection over the vocabulary would pause every stream
    parent.send(messages.Ready(hello.model.SerializeToString(), engine.device, engine.slots))
    threading.Thread(target=Connections(parent, core, hello, transfers).run, daemon=True).start()
    if "CPU" in engine.device:

        def use_threads(count: int) -> None:
            core.threads = settings.threads or count

        arguments = (lambda: core.load().running > 0, use_threads)
        threading.Thread(target=share_cores, args=arguments, daemon=True).start()
    core.run()
    if store:
        store.flush()
    os._exit(0)


def _progress_reporter(parent: Parent, size: int) -> Callable[[float], None]:
    """A quick load stays silent."""
    due, shown = time.monotonic() + _QUIET_SECONDS, False

    def report(fraction: float) -> None:
        nonlocal due, shown
        if time.monotonic() >= due or (shown and fraction >= 1):
            due, shown = time.monotonic() + _PROGRESS_SECONDS, True
            parent.send(messages.LoadProgress(round(fraction * size), size))

    return report


def main(parent: Parent) -> NoReturn:
    config: messages.WorkerConfig = parent.receive()
    logging.basicConfig(level=logging.WARNING, handlers=[ForwardingHandler(parent)])
    logging.getLogger("runner").setLevel(config.log_level)
    try:
        serve(parent, config)
    except Exception as error:
        reason = str(error)
        if not isinstance(error, RunnerError):
            logging.getLogger(__name__).exception("the worker failed")
            reason = f"{type(error).__name__}: {error}"
        parent.send(messages.Failed.because(reason))
    os._exit(1)  # native libraries may hang or abort in their exit handlers
