"""Split models on ggml RPC: lending this machine's devices, and reaching those of others."""

import ipaddress
import os
import socket
import threading
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_size_t, c_void_p

import llama_cpp
import psutil

from runner.engines.llamacpp import device, native
from runner.engines.machine import usable_cores
from runner.errors import RunnerError

# A shard answers one head at a time, and llama.cpp would wait for its turn without end.
CONNECT_SECONDS = 10.0
_MOST_DEVICES = 16


def serve_shard(
    host: str, port: int, threads: int | None, on_ready: Callable[[str, str], None]
) -> None:
    """Serve until interrupted. `on_ready` gets the address and the devices' name."""
    native.start()
    _require_rpc()
    host = _listening_address(host)
    local = device.gpus()
    handles = [processor.handle for processor in local or [device.cpu()]]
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
    _notice_dead_peers(descriptor)
    on_ready(f"{host}:{port}", device.name_of(local))
    server.join()
    raise RunnerError(f"the shard stopped listening ({native.last_failure()}): start it again")


def connect(addresses: Sequence[str]) -> list[device.Processor]:
    """The devices of the shards at these addresses."""
    if not addresses:
        return []
    _require_rpc()
    endpoints = [_endpoint(address) for address in addresses]
    if len(set(endpoints)) < len(endpoints):
        raise RunnerError("--shards names one shard twice: list each once")
    found = [processor for endpoint in endpoints for processor in _devices_at(endpoint)]
    if len(found) + len(device.gpus()) > _MOST_DEVICES:
        raise RunnerError(f"llama.cpp uses at most {_MOST_DEVICES} devices: name fewer --shards")
    return found


def _require_rpc() -> None:
    if not llama_cpp.llama_supports_rpc():
        raise RunnerError(
            "this build of llama.cpp cannot split models: run `make setup`, or reinstall "
            'llama-cpp-python with CMAKE_ARGS="-DGGML_RPC=ON"'
        )


def _resolve(host: str, flag: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, ValueError):
        raise RunnerError(
            f"{flag} {host!r} is no IPv4 address or known host name, and ggml RPC needs one"
        ) from None


def _listening_address(host: str) -> str:
    address = _resolve(host, "--host")
    if ipaddress.ip_address(address).is_unspecified:
        raise RunnerError(
            "a shard has no authentication, so it never listens on every interface: give --host "
            "this machine's address on a network that you trust"
        )
    return address


def _endpoint(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise RunnerError(f"--shards takes HOST:PORT, as `runner shard` prints it, not {address!r}")
    return f"{_resolve(host, '--shards')}:{int(port)}"


def _devices_at(endpoint: str) -> list[device.Processor]:
    found: list[device.Processor] = []

    def ask() -> None:
        if backend := native.bind("ggml_backend_rpc_add_server", c_void_p, c_char_p)(
            endpoint.encode()
        ):
            indexes = range(native.backend_device_count(backend))
            found.extend([device.describe(native.backend_device_at(backend, i)) for i in indexes])

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(CONNECT_SECONDS)
    if found and all(processor.total for processor in found):
        return found
    host, _, port = endpoint.partition(":")
    cure = f"on that machine, run `runner shard --host {host} --port {port}`"
    if asking.is_alive():
        raise RunnerError(
            f"the shard at {endpoint} does not answer, and each serves one model at a time: stop "
            f"the model that holds it, or check the network and, {cure}"
        )
    raise RunnerError(f"no shard of this version of Tutti is at {endpoint}: {cure}")


def _listeners() -> list[tuple[int, int]]:
    """This process's listening sockets, as descriptor and port."""
    connections = psutil.Process().net_connections("tcp4")
    return [(c.fd, c.laddr.port) for c in connections if c.status == psutil.CONN_LISTEN]


def _notice_dead_peers(listener: int) -> None:
    """Or a head that loses power would hold the shard for ever. Connections inherit these."""
    idle = getattr(socket, "TCP_KEEPIDLE", None) or vars(socket)["TCP_KEEPALIVE"]
    with socket.socket(fileno=os.dup(listener)) as copy:
        copy.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in ((idle, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 3)):
            copy.setsockopt(socket.IPPROTO_TCP, option, value)
