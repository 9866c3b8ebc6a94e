"""Addresses and connections of a split model's shards, on either engine."""

import ipaddress
import socket
from collections.abc import Sequence

from runner.errors import RunnerError

# Both ends of an MLX shard's connection begin with it. ggml RPC hangs up on its first byte.
MLX_GREETING = b"Tutti MLX shard\n"

_SILENT_SECONDS, _PROBE_SECONDS, _PROBES = 4, 2, 3
_UNACKNOWLEDGED_MILLISECONDS = 10_000


def resolve(host: str, flag: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, ValueError):
        raise RunnerError(
            f"{flag} {host!r} is no IPv4 address or known host name, and a shard needs one"
        ) from None


def listening_address(host: str) -> str:
    address = resolve(host, "--host")
    if ipaddress.ip_address(address).is_unspecified:
        raise RunnerError(
            "a shard has no authentication, so it never listens on every interface: give --host "
            "this machine's address on a network that you trust"
        )
    return address


def cannot_listen(host: str, port: int, cause: str) -> RunnerError:
    return RunnerError(
        f"cannot listen on {host}:{port} ({cause}): choose a free --port, "
        "and a --host that is this machine's"
    )


def endpoints_of(addresses: Sequence[str]) -> list[str]:
    """Each of `--shards` as IP:PORT."""
    endpoints = [_endpoint(address) for address in addresses]
    if len(set(endpoints)) < len(endpoints):
        raise RunnerError("--shards names one shard twice: list each once")
    return endpoints


def _endpoint(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise RunnerError(f"--shards takes HOST:PORT, as `runner shard` prints it, not {address!r}")
    return f"{resolve(host, '--shards')}:{int(port)}"


def dial(endpoint: str, seconds: float) -> socket.socket:
    host, _, port = endpoint.partition(":")
    return socket.create_connection((host, int(port)), seconds)


def read_greeting(connection: socket.socket) -> bool:
    """Whether the other end is an MLX shard, or the head of one. Raises TimeoutError."""
    received = b""
    try:
        while received != MLX_GREETING and MLX_GREETING.startswith(received):
            if not (more := connection.recv(len(MLX_GREETING) - len(received))):
                break
            received += more
    except ConnectionError:
        return False
    return received == MLX_GREETING


def is_mlx_shard(endpoint: str, seconds: float) -> bool:
    try:
        with dial(endpoint, seconds) as connection:
            connection.sendall(MLX_GREETING)
            return read_greeting(connection)
    except OSError:
        return False


def enable_keepalive(connection: socket.socket) -> None:
    """Or it would wait for ever on a machine that has lost power. A listener passes these on."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_KEEPIDLE": _SILENT_SECONDS,
        "TCP_KEEPALIVE": _SILENT_SECONDS,  # macOS's name for it
        "TCP_KEEPINTVL": _PROBE_SECONDS,
        "TCP_KEEPCNT": _PROBES,
    }
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def set_timeouts(connection: socket.socket) -> None:
    enable_keepalive(connection)
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):  # probes pause while data is unanswered
        connection.setsockopt(socket.IPPROTO_TCP, option, _UNACKNOWLEDGED_MILLISECONDS)
