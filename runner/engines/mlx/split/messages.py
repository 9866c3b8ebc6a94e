"""What a head and a shard send each other beside the ring: typed MessagePack, with its length."""

import socket
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated, Any, Literal, cast

import msgspec
import numpy as np
from msgspec import Meta, Struct

from runner.engines.interface import Tensors
from runner.engines.shard_network import set_timeouts

PROTOCOL = 1
MAX_RANKS = 16
_MAX_MESSAGE_BYTES = 1 << 30

Count = Annotated[int, Meta(ge=0)]
Address = Annotated[str, Meta(pattern=r"^\d{1,3}(\.\d{1,3}){3}:\d{1,5}\Z")]


def versions() -> dict[str, str]:
    """Ranks must build the same graph, or they would wait for each other or sum the wrong parts."""
    packages = {"Tutti": "tutti-runner", "MLX": "mlx", "mlx-lm": "mlx-lm"}
    return {"protocol": str(PROTOCOL)} | {name: version(p) for name, p in packages.items()}


# Forming a group. The shard and the head take turns, in this order.


class Hello(Struct, tag=True):
    """It stays the same in every version."""

    versions: dict[str, str]


class Join(Struct, tag=True):
    ranks: Annotated[int, Meta(ge=2, le=MAX_RANKS)]


class Offer(Struct, tag=True):
    weights: str  # their digest
    backend: str  # CPU, Metal or CUDA
    address: Address  # where it will listen on the ring


class Ring(Struct, tag=True):
    rank: Count
    addresses: list[Address]


class Loaded(Struct, tag=True):
    spare_bytes: Count  # what its weights leave


class Limits(Struct, tag=True):
    slots: Count
    context: Count
    cache_bytes: Count  # of one rank


# The head's commands, which every rank applies. A shard answers each with `Done`.


class Array(Struct):
    dtype: Literal["float16", "float32", "uint16"]
    shape: tuple[Count, ...]
    data: bytes


def pack(tensors: Tensors) -> dict[str, Array]:
    return {
        name: Array(cast(Any, t.dtype.name), t.shape, t.tobytes()) for name, t in tensors.items()
    }


def unpack(arrays: dict[str, Array]) -> Tensors:
    return {name: np.frombuffer(a.data, a.dtype).reshape(a.shape) for name, a in arrays.items()}


class Execute(Struct, tag=True):
    chunks: list[tuple[Count, Count, list[Count], Count]]  # the first fields of a `Chunk`


class Fork(Struct, tag=True):
    source: Count
    target: Count
    length: Count
    checkpoint: Count | None


class Free(Struct, tag=True):
    sequence: Count


class TakeCheckpoint(Struct, tag=True):
    sequence: Count
    checkpoint: Count


class DropCheckpoints(Struct, tag=True):
    checkpoints: list[Count]


class ExportTokens(Struct, tag=True):
    sequence: Count
    start: Count
    end: Count


class ExportCheckpoint(Struct, tag=True):
    checkpoint: Count
    length: Count


class ImportTokens(Struct, tag=True):
    sequence: Count
    start: Count
    end: Count
    arrays: dict[str, Array]  # this rank's KV heads


class ImportCheckpoint(Struct, tag=True):
    sequence: Count
    length: Count
    arrays: dict[str, Array]


Transfer = ExportTokens | ExportCheckpoint | ImportTokens | ImportCheckpoint
Command = Execute | Fork | Free | TakeCheckpoint | DropCheckpoints | Transfer


class Done(Struct, tag=True):
    refused: bool = False  # for a full cache, or tensors that are not this model's
    arrays: dict[str, Array] = {}  # of an export


class Failed(Struct, tag=True):
    """A shard's last message."""

    reason: str

    @classmethod
    def because(cls, error: Exception | str) -> "Failed":
        """It may hold a path that is not UTF-8."""
        return cls(str(error).encode(errors="backslashreplace").decode())


ShardMessage = Hello | Offer | Loaded | Done | Failed


class Channel:
    """One thread may send while another receives. Both raise OSError once it is of no use."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        set_timeouts(connection)
        self.socket, self._reader = connection, connection.makefile("rb")

    def send(self, message: Struct) -> None:
        data = msgspec.msgpack.encode(message)
        self.socket.sendall(len(data).to_bytes(4) + data)

    def receive(self, kind: Any) -> Any:
        if (length := int.from_bytes(self._read(4))) > _MAX_MESSAGE_BYTES:
            raise ConnectionError("a message is too long")
        try:
            return msgspec.msgpack.decode(self._read(length), type=kind)
        except (ValueError, RecursionError) as error:
            raise ConnectionError(f"a message is malformed: {error}") from None

    def hang_up(self) -> None:
        """A thread that is receiving gets OSError."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._reader.close()
        self.socket.close()

    def _read(self, length: int) -> bytes:
        if len(data := self._reader.read(length)) < length:
            raise ConnectionError("the connection was closed")
        return data
