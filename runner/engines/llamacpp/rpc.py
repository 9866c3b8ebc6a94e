"""What both ends of a ggml RPC connection need."""

import socket

import llama_cpp

from runner.errors import RunnerError

_SILENT_SECONDS, _PROBE_SECONDS, _PROBES = 4, 2, 3


def require_rpc() -> None:
    if not llama_cpp.llama_supports_rpc():
        raise RunnerError(
            "this build of llama.cpp cannot split models: run `make setup`, or reinstall "
            'llama-cpp-python with CMAKE_ARGS="-DGGML_RPC=ON"'
        )


def resolve(host: str, flag: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, ValueError):
        raise RunnerError(
            f"{flag} {host!r} is no IPv4 address or known host name, and ggml RPC needs one"
        ) from None


def enable_keepalive(connection: socket.socket) -> None:
    """ggml would wait for ever on a machine that has lost power. A listener passes these on."""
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
