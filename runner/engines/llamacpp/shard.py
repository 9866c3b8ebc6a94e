"""A member of a split model: lends this machine's devices to a head elsewhere, on ggml RPC."""

import ipaddress
import os
import socket
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_size_t, c_void_p, cast
from typing import Any

import psutil

from runner.engines.llamacpp import device, native, rpc
from runner.engines.machine import host_memory, usable_cores
from runner.errors import RunnerError

_GET_MEMORY = 2  # its place among the function pointers that a ggml device begins with


def serve_shard(
    host: str, port: int, threads: int | None, on_ready: Callable[[str, str], None]
) -> None:
    """Serve until interrupted. `on_ready` gets the address and the devices' name."""
    native.start()
    rpc.require_rpc()
    host = _listening_address(host)
    local = device.gpus()
    handles = [processor.handle for processor in local] or [_truthful_cpu()]
    start = native.bind(
        "ggml_backend_rpc_start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
    )
    devices = (c_void_p * len(handles))(*handles)
    arguments = (f"{host}:{port}".encode(), None, threads or usable_cores(), len(handles), devices)
    # The call never returns, and on the main thread it would swallow Ctrl-C.
    server = threading.Thread(target=start, args=arguments, daemon=True)
    server.start()
    while not (listeners := _listeners()):
        server.join(0.02)
        if not server.is_alive():
            raise RunnerError(
                f"cannot listen on {host}:{port} ({native.last_failure()}): choose a free --port, "
                "and a --host that is this machine's"
            )
    descriptor, port = listeners[0]
    with socket.socket(fileno=os.dup(descriptor)) as listener:
        rpc.notice_dead_peers(listener)
    on_ready(f"{host}:{port}", device.name_of(local))
    server.join()
    raise RunnerError(f"the shard stopped listening ({native.last_failure()}): start it again")


def _truthful_cpu() -> int:
    """ggml calls all of a machine's memory free, even past a container's limit."""
    handle = device.cpu().handle
    cast(handle, POINTER(c_void_p))[_GET_MEMORY] = cast(_memory_callback, c_void_p)
    return handle


def _report_memory(_: int, free: Any, total: Any) -> None:
    total[0], free[0] = (max(0, size) for size in host_memory())


_memory_callback = CFUNCTYPE(None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))(_report_memory)


def _listening_address(host: str) -> str:
    address = rpc.resolve(host, "--host")
    if ipaddress.ip_address(address).is_unspecified:
        raise RunnerError(
            "a shard has no authentication, so it never listens on every interface: give --host "
            "this machine's address on a network that you trust"
        )
    return address


def _listeners() -> list[tuple[int, int]]:
    """This process's listening sockets, as descriptor and port."""
    connections = psutil.Process().net_connections("tcp4")
    return [(c.fd, c.laddr.port) for c in connections if c.status == psutil.CONN_LISTEN]
