"""The head of a split model: reaching its shards, and noticing when one is lost."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import psutil

from runner.engines.llamacpp import device, native, rpc
from runner.engines.shard_network import endpoints_of, is_mlx_shard, set_timeouts
from runner.errors import RunnerError

log = logging.getLogger(__name__)

# A shard may be starting. It also answers one head at a time, and llama.cpp would wait for ever.
CONNECT_SECONDS = 5.0
_POLL_SECONDS = 0.25
_MAX_DEVICES = 16
_MEMORY_STEP = 16 << 20


def connect(addresses: Sequence[str]) -> list[device.Processor]:
    """The devices of the shards at these addresses."""
    if not addresses:
        return []
    rpc.require_rpc()
    # A shard claims to have every kernel, and AMD's and older NVIDIA cards lack this one.
    os.environ["LLAMA_KV_ROWS_DISABLE"] = "1"
    endpoints = endpoints_of(addresses)
    found = [processor for endpoint in endpoints for processor in _devices_at(endpoint)]
    if len(found) + len(device.gpus()) > _MAX_DEVICES:
        raise RunnerError(f"llama.cpp uses at most {_MAX_DEVICES} devices: name fewer --shards")
    return found


@contextmanager
def watched(addresses: Sequence[str]) -> Iterator[None]:
    """End this process if a shard is lost.

    llama.cpp aborts it anyway, but not before the next request, which would be sent here in vain.
    """
    endpoints = endpoints_of(addresses)
    connections: dict[str, socket.socket] = {}
    with ExitStack() as stack:
        for found in psutil.Process().net_connections("tcp4") if endpoints else ():
            if (endpoint := ":".join(map(str, found.raddr))) in endpoints:
                connections[endpoint] = stack.enter_context(socket.socket(fileno=os.dup(found.fd)))
                set_timeouts(connections[endpoint])
        if connections:
            stopped = threading.Event()
            watcher = threading.Thread(target=_watch, args=(connections, stopped), daemon=True)
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(stopped.set)
        yield


def _watch(connections: dict[str, socket.socket], stopped: threading.Event) -> None:
    while not stopped.wait(_POLL_SECONDS):
        for endpoint, connection in connections.items():
            if not _is_open(connection):
                log.error("lost the shard at %s; the model comes back when it does", endpoint)
                os._exit(1)


def _is_open(connection: socket.socket) -> bool:
    try:
        return bool(connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except OSError as error:
        return isinstance(error, BlockingIOError)


def _describe(handle: int) -> device.Processor:
    """ggml calls all of a CPU's memory free, so find the most that the shard will allocate."""
    processor = device.describe(handle)
    low, high = (0 if processor.free == processor.total else processor.free), processor.free
    while high - low > _MEMORY_STEP:
        size = (low + high) // 2
        buffer = native.allocate_buffer(native.device_buffer_type(handle), size)
        low, high = (size, high) if buffer else (low, size)
        native.free_buffer(buffer)
    return processor._replace(free=low)


def _devices_at(endpoint: str) -> list[device.Processor]:
    deadline = time.monotonic() + CONNECT_SECONDS
    found: list[device.Processor] = []

    def query() -> None:
        while not (backend := native.add_rpc_server(endpoint)):
            if time.monotonic() > deadline:
                return
            time.sleep(_POLL_SECONDS)
        indexes = range(native.backend_device_count(backend))
        found.extend([_describe(native.backend_device_at(backend, i)) for i in indexes])

    thread = threading.Thread(target=query, daemon=True)
    thread.start()
    thread.join(2 * CONNECT_SECONDS)
    native.last_failure()  # a refused connection is not the reason for what fails later
    if found and all(processor.total for processor in found):
        return found
    host, _, port = endpoint.partition(":")
    cure = f"on that machine, run `runner shard --host {host} --port {port}`"
    if thread.is_alive():
        raise RunnerError(
            f"the shard at {endpoint} does not answer, and each serves one model at a time: stop "
            f"the model that holds it, or check the network and, {cure}"
        )
    if is_mlx_shard(endpoint, CONNECT_SECONDS):
        raise RunnerError(f"the shard at {endpoint} runs MLX: use --engine mlx here, or {cure}")
    raise RunnerError(f"no shard of this version of Tutti is at {endpoint}: {cure}")
