"""A member of a split model: lends this machine's devices to a head elsewhere, on ggml RPC."""

import os
import resource
import socket
import sys
import threading
from collections.abc import Callable

import psutil

from runner.engines.llamacpp import device, native, rpc
from runner.engines.machine import host_memory, usable_cores
from runner.engines.shard_network import cannot_listen, enable_keepalive, listening_address
from runner.errors import RunnerError


def serve_shard(
    host: str, port: int, threads: int | None, on_ready: Callable[[str, str], None]
) -> None:
    """Serve until interrupted. `on_ready` gets the address and the devices' name."""
    native.start()
    rpc.require_rpc()
    host = listening_address(host)
    local = device.gpus()
    handles = [processor.handle for processor in local or [device.cpu()]]
    arguments = (f"{host}:{port}", threads or usable_cores(), handles)
    # The call never returns, and on the main thread it would swallow Ctrl-C.
    server = threading.Thread(target=native.serve_rpc, args=arguments, daemon=True)
    server.start()
    while not (listeners := _listeners()):
        server.join(0.02)
        if not server.is_alive():
            raise cannot_listen(host, port, native.last_failure())
    descriptor, port = listeners[0]
    with socket.socket(fileno=os.dup(descriptor)) as listener:
        enable_keepalive(listener)
    limited = not local and sys.platform == "linux"
    if limited:
        _limit_allocations()
    on_ready(f"{host}:{port}", device.name_of(local))
    while server.is_alive():
        server.join(1)
        if limited:
            _limit_allocations()
    raise RunnerError(f"the shard stopped listening ({native.last_failure()}): start it again")


def _limit_allocations() -> None:
    """Refuse buffers past the free memory, within a container's limit. The head measures that."""
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    soft = psutil.Process().memory_info().data + max(0, host_memory()[1])
    resource.setrlimit(resource.RLIMIT_DATA, (soft if hard < 0 else min(soft, hard), hard))


def _listeners() -> list[tuple[int, int]]:
    """This process's listening sockets, as descriptor and port."""
    connections = psutil.Process().net_connections("tcp4")
    return [(c.fd, c.laddr.port) for c in connections if c.status == psutil.CONN_LISTEN]
