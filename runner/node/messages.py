"""What a supervisor and its worker send each other."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from runner.engines.machine import Device
from tutti_proto.cluster_pb2 import ModelInfo

if TYPE_CHECKING:  # slow imports, which a worker's first message does not wait for
    from runner.engines.interface import EngineSettings
    from runner.models.files import ModelFiles
    from runner.node.endpoint import Endpoint

HEARTBEAT_SECONDS = 1.0


@dataclass(frozen=True)
class CacheSettings:
    """The prefix cache's tiers below the device. A size of 0 turns one off."""

    ram_bytes: int | None = None  # for each model; None suits it to the machine
    disk_bytes: int = 0  # for all models in `folder`
    folder: Path | None = None
    transfers: bool = True  # to and from other nodes
    role: str = "both"  # or "prefill" or "decode"
    transfer_kl: float = 0.01  # the most that another node's state may change the next tokens


@dataclass(frozen=True)
class WorkerConfig:
    """The supervisor's first message."""

    node: str
    instance: str
    engine: str
    files: ModelFiles
    size_bytes: int
    settings: EngineSettings
    log_level: int
    cache: CacheSettings = CacheSettings()


@dataclass(frozen=True)
class DesiredState:
    """Each later one. It is sent whole on any change."""

    coordinators: frozenset[Endpoint] = frozenset()
    draining: bool = False
    stopping: bool = False  # exit once idle


class Probed(Struct, tag=True):
    """The worker's first message."""

    device: Device


class LoadProgress(Struct, tag=True):
    done: int  # bytes of weights
    total: int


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
    keep_alive: float | None = None  # from the latest request since the last heartbeat that has one


class LogEntry(Struct, tag=True):
    level: int
    content: str  # JSON of the message and its fields


class Failed(Struct, tag=True):
    reason: str

    @classmethod
    def because(cls, reason: str) -> Failed:
        """It may hold a path that is not UTF-8."""
        return cls(reason.encode(errors="backslashreplace").decode())


WorkerMessage = Probed | LoadProgress | Ready | Heartbeat | LogEntry | Failed
