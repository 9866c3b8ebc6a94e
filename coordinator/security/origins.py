"""Keeps a web page from driving the cluster, directly or by rebinding its own DNS name."""

import ipaddress
import socket
from fnmatch import fnmatchcase

from coordinator.errors import ApiError
from coordinator.settings import Settings
from tutti_proto.joining import is_loopback, split_address

# No one can register these, so no one can rebind them. The last is how a container calls its host.
_RESERVED = ("localhost", "*.localhost", "host.docker.internal")


class OriginPolicy:
    def __init__(self, settings: Settings) -> None:
        names = [*_RESERVED, settings.host, settings.advertise or "", *settings.allowed_hosts]
        if not is_loopback(settings.host):
            machine = socket.gethostname()
            short = machine.partition(".")[0]
            names += [machine, short, f"{short}.local"]
        self._names = [name.lower() for name in names if name]
        self._origins = settings.cors_origins

    def check(self, host: str, origin: str | None) -> None:
        if host and not self._is_ours(host):
            raise ApiError(
                403,
                f"This server does not answer to the name {host[:100]!r}. If it should, start it "
                "with --allow-host NAME.",
                code="host_not_allowed",
            )
        if origin is None or origin.lower().partition("://")[2] == host.lower():
            return
        if origin not in self._origins and "*" not in self._origins:
            raise ApiError(
                403,
                f"Pages from {origin[:100]!r} may not call this server. If they should, start it "
                "with --cors ORIGIN.",
                code="origin_not_allowed",
            )

    def _is_ours(self, host: str) -> bool:
        try:
            name = split_address(host)[0].lower().removesuffix(".")
        except ValueError:
            return False
        return any(fnmatchcase(name, pattern) for pattern in self._names) or _is_address(name)


def _is_address(name: str) -> bool:
    """Only a name can be rebound, so a literal address is always safe."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
