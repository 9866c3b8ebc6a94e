"""Web search, by the ddgs metasearch library or by the operator's SearXNG."""

import base64
from collections.abc import Iterable

import httpx
import msgspec
from ddgs import DDGS
from ddgs.exceptions import DDGSException

from coordinator.browser.fetch import Fetcher
from coordinator.browser.guard import AddressGuard
from coordinator.browser.hosts import AllowedHosts
from coordinator.browser.links import host_of
from coordinator.browser.results import BrowseError, PageRef

_MAX_URL = 1000
_INSTEAD = "Open a URL that you know, or answer without searching."


class _SearxngHit(msgspec.Struct):
    url: str | None = None
    title: str | None = None
    content: str | None = None


class _SearxngReply(msgspec.Struct):
    results: list[_SearxngHit]
    unresponsive_engines: list[object] = []


def search_ddgs(query: str, count: int) -> list[PageRef]:
    try:
        hits = DDGS().text(query, max_results=count)
    except DDGSException as error:
        if str(error) == "No results found.":
            return []
        raise BrowseError(f"The search failed ({error!s:.200}). {_INSTEAD}") from None
    return _normalize(((hit.get("href"), hit.get("title"), hit.get("body")) for hit in hits), count)


async def search_searxng(server: str, query: str, count: int) -> list[PageRef]:
    given = httpx.URL(server)
    path = given.path.rstrip("/").removesuffix("/search") + "/search"
    url = given.copy_with(path=path, userinfo=b"").copy_merge_params({"q": query, "format": "json"})
    login = base64.b64encode(f"{given.username}:{given.password}".encode()).decode()
    headers = {"Authorization": f"Basic {login}"} if given.userinfo else None
    # The operator chose this host, so it may be private. That lets the model search it, no more.
    fetcher = Fetcher(AddressGuard(AllowedHosts([url.raw_host.decode()])))
    try:
        download = await fetcher.get(str(url), headers)
    except BrowseError:
        raise BrowseError(f"The SearXNG server did not answer. {_INSTEAD}") from None
    try:
        reply = msgspec.json.decode(download.body or b"", type=_SearxngReply)
    except (msgspec.DecodeError, UnicodeError):
        raise BrowseError(
            f"The SearXNG server answered HTTP {download.status} with no results; its operator may "
            f"need to add `json` to search.formats in settings.yml. {_INSTEAD}"
        ) from None
    if not reply.results and reply.unresponsive_engines:
        raise BrowseError(f"SearXNG found nothing, and some of its engines failed. {_INSTEAD}")
    return _normalize(((hit.url, hit.title, hit.content) for hit in reply.results), count)


def _normalize(
    hits: Iterable[tuple[str | None, str | None, str | None]], count: int
) -> list[PageRef]:
    sources: dict[str, PageRef] = {}
    for url, title, snippet in hits:
        if url and url.startswith(("http://", "https://")) and len(url) <= _MAX_URL:
            source = PageRef(url, _line(title, 200) or host_of(url), _line(snippet, 400))
            sources.setdefault(url, source)
    return list(sources.values())[:count]


def _line(text: str | None, length: int) -> str:
    return " ".join((text or "").split())[:length]
