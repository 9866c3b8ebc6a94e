"""What a supervisor and its worker send each other."""

from dataclasses import dataclass

from msgspec import Struct

from runner.engines.interface import EngineSettings
from runner.models.files import ModelFiles
from runner.node.endpoint import Endpoint
from tutti_proto.cluster_pb2 import ModelInfo

HEARTBEAT_SECONDS = 1.0


@dataclass(frozen=True)
class WorkerConfig:
    """The supervisor's first message."""

    node: str
    instance: str
    engine: str
    files: ModelFiles
    settings: EngineSettings
    log_level: int


@dataclass(frozen=True)
class DesiredState:
    """Each later one. It is sent whole on any change."""

    coordinators: frozenset[Endpoint] = frozenset()
    draining: bool = False
    stopping: bool = False  # exit once idle


class Ready(Struct, tag=True):
    model: bytes
    device: str
    slots: int

    @property
    def info(self) -> ModelInfo:
        return ModelInfo.FromString(self.model)


class Heartbeat(Struct, tag=True):
    running: int
    waiting: int
    steps: int
    requests: int  # received so far, which shows those that ended between two heartbeats
    refusal: str  # why a coordinator refuses this worker, if one does


class LogEntry(Struct, tag=True):
    level: int
    content: str  # JSON of the message and its fields


class Failed(Struct, tag=True):
    reason: str


WorkerMessage = Ready | Heartbeat | LogEntry | Failed
