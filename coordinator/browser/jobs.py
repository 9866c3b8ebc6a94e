"""What a child process does for the browser. The coordinator itself never touches the web."""

import asyncio

from coordinator.browser.extraction import extract
from coordinator.browser.fetch import Fetcher, FetchLimits
from coordinator.browser.guard import AddressGuard
from coordinator.browser.hosts import AllowedHosts
from coordinator.browser.results import BrowseError, Page, PageRef
from coordinator.browser.search import search_ddgs, search_searxng


def read(url: str, allowed_hosts: list[str], as_source: bool) -> Page:
    return extract(
        asyncio.run(Fetcher(AddressGuard(AllowedHosts(allowed_hosts))).get(url)), as_source
    )


def download(url: str, allowed_hosts: list[str], max_bytes: int) -> tuple[str, bytes]:
    guard, limits = (
        AddressGuard(AllowedHosts(allowed_hosts)),
        FetchLimits(max_bytes, only_text=False),
    )
    file = asyncio.run(Fetcher(guard, limits).get(url))
    if not 200 <= file.status < 300:
        raise BrowseError(f"{file.url:.200} answered HTTP {file.status}.")
    if file.truncated:
        raise BrowseError(f"{file.url:.200} is over {max_bytes:,} bytes.")
    charset = f";charset={file.charset}" if file.charset else ""
    return file.content_type + charset, file.body or b""


def search(query: str, count: int, searxng: str | None) -> list[PageRef]:
    if searxng:
        return asyncio.run(search_searxng(searxng, query, count))
    return search_ddgs(query, count)
