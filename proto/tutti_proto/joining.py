"""The addresses and the token in a `runner --join` line."""

import base64
import hashlib
import ipaddress
import re
from dataclasses import dataclass, field

DEFAULT_GRPC_PORT = 50051

_TOKEN = re.compile(r"tutti1\.([\w-]{16,})\.([\w-]{43})", re.ASCII)
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+))(?::(\d{1,5}))?", re.ASCII)


@dataclass(frozen=True)
class JoinToken:
    """The secret proves the node to the coordinator, and the pin the coordinator to the node."""

    secret: str = field(repr=False)
    pin: str

    @classmethod
    def parse(cls, text: str) -> "JoinToken":
        if not (match := _TOKEN.fullmatch(text.strip())):
            raise ValueError(
                "that is not a whole join token: copy the line that `runner keys` prints on the "
                "coordinator's machine"
            )
        return cls(*match.groups())

    def encode(self) -> str:
        return f"tutti1.{self.secret}.{self.pin}"


def pin_of(certificate_der: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(certificate_der).digest()).decode().rstrip("=")


def split_address(address: str, default_port: int = DEFAULT_GRPC_PORT) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address.strip())
    if not match or not 0 < (port := int(match[3] or default_port)) < 65536:
        raise ValueError(f"{address!r} is not an address: write HOST:PORT, or [IPV6]:PORT")
    return match[1] or match[2], port


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
