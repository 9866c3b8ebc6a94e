"""What a child process does for the browser. The coordinator itself never touches the web."""

import asyncio

from coordinator.browser.extraction import extract
from coordinator.browser.fetch import Fetcher
from coordinator.browser.guard import AddressGuard
from coordinator.browser.hosts import AllowedHosts
from coordinator.browser.results import Page, PageRef
from coordinator.browser.search import search_ddgs, search_searxng


def read(url: str, allowed_hosts: list[str], as_source: bool) -> Page:
    return extract(
        asyncio.run(Fetcher(AddressGuard(AllowedHosts(allowed_hosts))).get(url)), as_source
    )


def search(query: str, count: int, searxng: str | None) -> list[PageRef]:
    if searxng:
        return asyncio.run(search_searxng(searxng, query, count))
    return search_ddgs(query, count)
