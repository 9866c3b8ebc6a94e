"""How clients and nodes reach a coordinator, and what they must show it."""

import os
import socket
from dataclasses import dataclass, replace

import grpc
import psutil

from coordinator.security import named_keys
from coordinator.security.caller import LOCAL
from coordinator.security.keys import Key
from coordinator.security.secrets import Secrets, ensure_secrets
from coordinator.settings import Settings
from tutti_proto.joining import JoinToken, is_loopback, join_address

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Access:
    """On loopback, until a key is given or added, nothing is asked of anyone and no secret made."""

    settings: Settings
    secrets: Secrets | None = None
    is_new: bool = False

    @classmethod
    def of(cls, settings: Settings, needs_keys: bool = False) -> "Access":
        has_named_keys = os.path.exists(settings.home / named_keys.FILE_NAME)
        if settings.keyless and not (needs_keys or has_named_keys):
            return cls(settings)
        return cls(settings, *ensure_secrets(settings.home))

    @property
    def keys(self) -> list[Key]:
        """Those that are given or generated. Raises StartupError."""
        if not self.secrets or not self.admin_key:
            return []
        given = [Key.parse(text) for text in self.settings.api_keys]
        admin = Key.parse(self.admin_key, admin=True, name="(admin)")
        if self.settings.keyless:  # what was stored before the first named key is the admin's
            admin = replace(admin, caller=replace(admin.caller, id=LOCAL.id))
        return [*(given or [Key.parse(self.secrets.api_key, name="(generated)")]), admin]

    @property
    def admin_key(self) -> str | None:
        return self.settings.admin_key or (self.secrets.admin_key if self.secrets else None)

    @property
    def join_token(self) -> JoinToken | None:
        if not self.secrets or is_loopback(self.settings.host):
            return None
        return self.secrets.join_token

    @property
    def grpc_credentials(self) -> grpc.ServerCredentials | None:
        if not self.secrets or not self.join_token:
            return None
        pair = (self.secrets.private_key.encode(), self.secrets.certificate.encode())
        return grpc.ssl_server_credentials([pair])

    def join_command(self, grpc_port: int) -> str:
        command = f"runner --join {join_address(outside_host(self.settings), grpc_port)}"
        token = self.join_token
        return f"{command} --join-token {token.encode()}" if token else command

    def secret_lines(self, grpc_port: int) -> list[tuple[str, str]]:
        """Generated secrets only: the operator already knows the keys given by flag."""
        lines = []
        if self.secrets and not self.settings.api_keys:
            lines.append(("API key", self.secrets.api_key))
        if self.secrets and not self.settings.admin_key:
            lines.append(("Admin key", self.secrets.admin_key))
        return [*lines, ("Add a node", self.join_command(grpc_port))]


def inside_host(settings: Settings) -> str:
    """The host by which this machine reaches its own coordinator."""
    return _WILDCARDS.get(settings.host, settings.host)


def outside_host(settings: Settings) -> str:
    """The host by which other machines reach it."""
    if settings.advertise or settings.host not in _WILDCARDS:
        return settings.advertise or settings.host
    links = psutil.net_if_stats()
    found = [
        (name.startswith(("docker", "br-", "virbr", "veth", "bridge", "utun")), entry.address)
        for name, entries in psutil.net_if_addrs().items()
        if name in links and links[name].isup
        for entry in entries
        if entry.family == socket.AF_INET and not entry.address.startswith(("127.", "169.254."))
    ]
    # A real network's address is preferred to a container bridge's or a tunnel's.
    return min(found, key=lambda pair: pair[0])[1] if found else inside_host(settings)
