"""Which hosts and addresses may be fetched."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from coordinator.errors import StartupError

_GLOBAL_UNICAST = ip_network("2000::/3")
# An IPv6-only network reaches IPv4 hosts through this prefix.
_NAT64 = ip_network("64:ff9b::/96")
# Not routable, or tunnels to any IPv4 address, though some versions of Python call them global.
# Azure keeps its machines' agent at an address that looks public.
_SPECIAL = [
    ip_network(block)
    for block in (
        *("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32"),
        *("2001::/23", "2002::/16", "3fff::/20"),
    )
]
_ENTRY = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>(?:\*\.)?[\w.-]+))(?::(?P<port>\d+))?")


def is_global(address: IPv4Address | IPv6Address) -> bool:
    if address in _NAT64:
        return is_global(IPv4Address(address.packed[-4:]))
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False  # which covers mapped and compatible IPv4 addresses
    return (
        address.is_global and not address.is_multicast and all(address not in n for n in _SPECIAL)
    )


class AllowedHosts:
    """The operator's exceptions: `HOST`, `HOST:PORT` or `*.DOMAIN`."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = [_parse(entry) for entry in entries]

    def allow(self, host: str, port: int) -> bool:
        host = _canonical(host)
        return any(
            allowed_port in (None, port)
            and (host == name or (name.startswith("*.") and host.endswith(name[1:])))
            for name, allowed_port in self._entries
        )


def _parse(entry: str) -> tuple[str, int | None]:
    bare_v6 = entry.count(":") > 1 and "[" not in entry
    found = _ENTRY.fullmatch(f"[{entry}]".lower() if bare_v6 else entry.lower())
    try:
        if found:
            return _canonical(found["v6"] or found["name"]), int(found["port"] or 0) or None
    except UnicodeError:
        pass
    raise StartupError(
        f"--browse-host {entry!r} is not a host: give HOST, HOST:PORT or *.DOMAIN, with no scheme"
    )


def _canonical(host: str) -> str:
    try:
        return str(ip_address(host))
    except ValueError:
        name = host.lower().removesuffix(".")
        return name if name.isascii() else name.encode("idna").decode()
