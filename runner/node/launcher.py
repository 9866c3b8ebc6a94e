"""Starts worker processes, ahead of time where that shortens a node's start."""

from contextlib import closing

from runner.engines import worker_environment
from runner.engines.machine import Device
from runner.errors import RunnerError
from runner.node.messages import Failed, Probed
from tutti_proto.ipc import Child


class WorkerLauncher:
    """A spare worker imports its engine and probes the device while the supervisor starts.

    So the supervisor holds no GPU context, and no process sets one up only to exit.
    """

    def __init__(self) -> None:
        self.devices: dict[str, Device] = {}  # by engine, once probed
        self._spares: dict[str, Child] = {}

    def prestart(self, engine: str) -> None:
        self._spares[engine] = self.take(engine)

    def take(self, engine: str) -> Child:
        if (spare := self._spares.pop(engine, None)) and spare.process.poll() is None:
            return spare
        return Child("runner.node", engine, environment=worker_environment(engine))

    def device(self, engine: str) -> Device:
        """Blocks the first time."""
        if engine not in self.devices:
            if engine not in self._spares:
                self.prestart(engine)
            child = self._spares[engine]
            try:
                answer = child.receive(Probed | Failed)
            except OSError:
                answer = Failed(f"status {child.kill()}")
            if isinstance(answer, Failed):
                problem = f"the {engine} engine cannot start ({answer.reason})"
                raise RunnerError(f"{problem}: install it again")
            self.devices[engine] = answer.device
        return self.devices[engine]

    def close(self) -> None:
        """End the spares that no model took."""
        while self._spares:
            self._spares.popitem()[1].kill()


def probe_device(engine: str) -> Device:
    with closing(WorkerLauncher()) as launcher:
        return launcher.device(engine)
