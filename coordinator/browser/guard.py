"""Checks a URL, and says which addresses may be dialled for it."""

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from ipaddress import ip_address

import httpx

from coordinator.browser.hosts import AllowedHosts, is_global
from coordinator.browser.results import BrowseError

Resolver = Callable[[str], Awaitable[list[str]]]

_PORTS = {"http": 80, "https": 443}
_HAS_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*:(?![0-9]+(?:[/?#]|$))", re.IGNORECASE)


async def system_resolver(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def parse_url(text: str, base: httpx.URL | None = None) -> httpx.URL:
    """Models often leave out `https://`."""
    try:
        if base is not None:
            url = base.join(text)
        else:
            url = httpx.URL(text if _HAS_SCHEME.match(text) else "https://" + text.lstrip("/"))
        host = url.host
    except (httpx.InvalidURL, ValueError):
        raise BrowseError(f"{text!r:.200} is not a valid URL. Correct it, or search.") from None
    if url.scheme not in _PORTS:
        raise BrowseError(f"Only http and https URLs can be opened, not {text!r:.200}.")
    if not host or not 0 < _port(url) < 65536:
        raise BrowseError(f"{text!r:.200} has no valid host and port. Give a full URL.")
    if url.userinfo:
        raise BrowseError("A URL with a user name or password cannot be opened. Leave them out.")
    return url.copy_with(fragment=None)


@dataclass(frozen=True)
class AddressGuard:
    allowed: AllowedHosts
    resolve: Resolver = system_resolver

    async def addresses(self, url: httpx.URL) -> list[str]:
        """Dial these and not the name, whose next answer may differ."""
        host = url.raw_host.decode()
        try:
            addresses = [str(ip_address(host))]
        except ValueError:
            addresses = await self._look_up(host)
        if self.allowed.allow(host, _port(url)) or all(is_global(ip_address(a)) for a in addresses):
            return addresses
        raise BrowseError(
            f"{host} is not on the public internet, so it cannot be opened. Use a public site. "
            "(The server's operator can allow it with --browse-host.)"
        )

    async def _look_up(self, host: str) -> list[str]:
        try:
            if addresses := await self.resolve(host):
                return addresses
        except (OSError, UnicodeError):
            pass
        raise BrowseError(f"The host {host:.200} was not found. Check the URL, or search.")


def _port(url: httpx.URL) -> int:
    return _PORTS[url.scheme] if url.port is None else url.port
