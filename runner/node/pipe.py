"""What a supervisor and its worker say to each other, on a socket that only they hold."""

import pickle
import struct
from dataclasses import dataclass
from typing import Any

from runner.engines.interface import EngineSettings
from runner.models.files import ModelFiles
from runner.node.endpoint import Endpoint
from tutti_proto.cluster_pb2 import Load, ModelInfo

HEADER = struct.Struct("!I")
PULSE_SECONDS = 1.0


@dataclass(frozen=True)
class Start:
    node: str
    instance: str
    engine: str
    files: ModelFiles
    settings: EngineSettings
    log_level: int


@dataclass(frozen=True)
class Orders:
    """The whole of what the supervisor wants; sent again on any change."""

    coordinators: frozenset[Endpoint] = frozenset()
    draining: bool = False
    leaving: bool = False  # exit once idle


@dataclass(frozen=True)
class Ready:
    model: ModelInfo
    device: str
    slots: int


@dataclass(frozen=True)
class Pulse:
    load: Load
    refusal: str  # why a coordinator will not have this worker, if one will not


@dataclass(frozen=True)
class Logged:
    level: int
    message: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Failed:
    reason: str


def pack(message: object) -> bytes:
    body = pickle.dumps(message)
    return HEADER.pack(len(body)) + body
