"""One guarded GET: every hop is checked, and bytes, redirects and time are capped."""

import asyncio
import ssl
import zlib
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from email.message import Message
from functools import cache
from importlib.metadata import version

import httpx

from coordinator.browser.guard import AddressGuard, parse_url
from coordinator.browser.results import BrowseError

_REDIRECTS = (301, 302, 303, 307, 308)
_CONNECT_SECONDS = 5.0
_HEADERS = {
    "User-Agent": f"Mozilla/5.0 (compatible; Tutti/{version('tutti-runner')})",
    "Accept": "text/html,application/xhtml+xml,text/*;q=0.9,*/*;q=0.8",
    "Accept-Encoding": "gzip",
    "Accept-Language": "en,*;q=0.5",
}
_TEXT_SUBTYPES = ("json", "xml", "javascript", "yaml", "toml")


@dataclass(frozen=True)
class FetchLimits:
    size: int = 4 * 1024 * 1024  # after decompression
    redirects: int = 5
    seconds: float = 20.0
    only_text: bool = True


@dataclass(frozen=True)
class Download:
    url: str
    status: int
    content_type: str  # empty if the server named none
    charset: str | None
    body: bytes | None  # None if it is not text, and so was not downloaded
    truncated: bool


@dataclass(frozen=True)
class Fetcher:
    guard: AddressGuard
    limits: FetchLimits = field(default_factory=FetchLimits)

    async def get(self, address: str, headers: Mapping[str, str] | None = None) -> Download:
        """`headers` go to the first hop alone. No cookie is kept and no proxy is used."""
        url = parse_url(address)
        try:
            async with asyncio.timeout(self.limits.seconds):
                for _ in range(self.limits.redirects + 1):
                    if isinstance(found := await self._hop(url, headers or {}), Download):
                        return found
                    url, headers = parse_url(found, url), None
        except TimeoutError:
            problem = f"took over {self.limits.seconds:g} seconds"
        except (httpx.TransportError, OSError) as error:
            problem = f"could not be reached ({str(error) or type(error).__name__:.200})"
        except zlib.error:
            problem = "sent damaged compressed data"
        else:
            problem = f"is over {self.limits.redirects} redirects away"
        raise BrowseError(f"{url!s:.200} {problem}. Try another source.")

    async def _hop(self, url: httpx.URL, headers: Mapping[str, str]) -> Download | str:
        """The page, or where it redirects to."""
        addresses = await self.guard.addresses(url)
        async with (
            httpx.AsyncHTTPTransport(verify=_trusted()) as transport,
            aclosing(await _send(transport, url, addresses, headers)) as response,
        ):
            if response.status_code in _REDIRECTS and "location" in response.headers:
                return response.headers.get_list("location")[0]
            kind, charset = _content_type(response)
            wanted = _is_text(kind) or not self.limits.only_text
            body = await _read(response, self.limits.size) if wanted else None
        truncated = body is not None and len(body) > self.limits.size
        body = body and body[: self.limits.size]
        return Download(str(url), response.status_code, kind, charset, body, truncated)


@cache
def _trusted() -> ssl.SSLContext:
    return httpx.create_ssl_context()


async def _send(
    transport: httpx.AsyncHTTPTransport,
    url: httpx.URL,
    addresses: list[str],
    headers: Mapping[str, str],
) -> httpx.Response:
    request = httpx.Request(
        "GET",
        url.copy_with(host=addresses[0]),
        headers={**_HEADERS, **headers, "Host": url.netloc.decode()},
        # The certificate is checked against the name, though the address is what is dialled.
        extensions={
            "sni_hostname": url.raw_host.decode().removesuffix("."),
            "timeout": {"connect": _CONNECT_SECONDS if addresses[1:] else None},
        },
    )
    try:
        return await transport.handle_async_request(request)
    except (httpx.ConnectError, httpx.ConnectTimeout):
        if not addresses[1:]:
            raise
    return await _send(transport, url, addresses[1:], headers)


def _content_type(response: httpx.Response) -> tuple[str, str | None]:
    if not (values := response.headers.get_list("content-type")):
        return "", None
    header = Message()
    header["content-type"] = values[-1]
    return header.get_content_type()[:100], header.get_content_charset()


def _is_text(kind: str) -> bool:
    return not kind or kind.startswith("text/") or kind.endswith(_TEXT_SUBTYPES)


async def _read(response: httpx.Response, limit: int) -> bytes:
    """Stops a byte past `limit`. httpx would inflate each chunk whole, however large it grew."""
    encoding = response.headers.get("content-encoding", "").strip().lower()
    compressed = encoding in ("gzip", "x-gzip", "deflate")
    if not compressed and encoding not in ("", "identity"):
        raise BrowseError(f"The page is compressed as {encoding!r:.40}. Try another source.")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # a gzip or a zlib header
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += inflater.decompress(chunk, limit + 1 - len(body)) if compressed else chunk
        if len(body) > limit or inflater.eof:
            break
    return bytes(body)
