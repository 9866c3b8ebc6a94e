"""The web as the tools see it: searches, and pages that are remembered for a while."""

from typing import Any, TypeVar
from urllib.parse import urlsplit

from cachetools import TTLCache

from coordinator.browser.hosts import AllowedHosts
from coordinator.browser.results import BrowseError, Page, PageRef
from coordinator.errors import StartupError
from coordinator.settings import Settings
from tutti_proto.ipc import child_environment
from tutti_proto.ipc.pool import Pool

T = TypeVar("T")

MAX_RESULTS = 10
_PROCESSES = 4
_VARIABLES = r"SSL_CERT_(FILE|DIR)|(?i:(https?|all|no|ddgs)_proxy)"
_CALL_SECONDS = 60.0
# A model opens a page, scrolls and searches in it, and its line numbers must hold meanwhile.
_KEPT_PAGES = 16
_KEPT_SECONDS = 300.0


class Web:
    def __init__(self, settings: Settings) -> None:
        AllowedHosts(settings.browse_hosts)  # a typo stops the start, and not the first call
        _check_searxng(settings.searxng)
        self._settings = settings
        environment = child_environment(_VARIABLES)
        self._pool = Pool("coordinator.browser.jobs", _PROCESSES, environment=environment)
        self._pages: TTLCache[tuple[str, bool], Page] = TTLCache(_KEPT_PAGES, _KEPT_SECONDS)

    async def search(self, query: str, count: int) -> tuple[PageRef, ...]:
        arguments = (query, min(max(count, 1), MAX_RESULTS), self._settings.searxng)
        return await self._call("search", *arguments, gives=tuple[PageRef, ...])

    async def open(self, url: str, as_source: bool = False) -> Page:
        """Whatever the server answered, an error page too."""
        if (page := self._pages.get((url, as_source))) is None:
            page = await self._call("read", url, self._settings.browse_hosts, as_source, gives=Page)
            if page.status < 400:
                self._pages[url, as_source] = self._pages[page.url, as_source] = page
        return page

    async def read(self, url: str, as_source: bool = False) -> tuple[Page, str]:
        """A page that has text to read, and that text."""
        page = await self.open(url, as_source)
        if page.status >= 400:
            problem = f"answered HTTP {page.status}"
        elif page.text is None:
            problem = f"is {page.content_type or 'binary data'}, and only HTML and text can be read"
        elif not page.text.strip():
            problem = "has no readable text; it may need JavaScript, which is not run"
        else:
            return page, page.text
        raise BrowseError(f"{page.url:.200} {problem}. Try another source.")

    async def download(self, url: str, max_bytes: int) -> tuple[str, bytes]:
        """Any file's content type and bytes, behind the same guards. Raises JobError."""
        arguments = (url, self._settings.browse_hosts, max_bytes)
        return await self._call("download", *arguments, gives=tuple[str, bytes])

    async def _call(self, function: str, *arguments: Any, gives: type[T]) -> T:
        try:
            return await self._pool.call_async(
                function, *arguments, gives=gives, seconds=_CALL_SECONDS
            )
        except TimeoutError:
            message = f"This took over {_CALL_SECONDS:g} seconds. Try another source."
            raise BrowseError(message) from None


def _check_searxng(url: str | None) -> None:
    try:
        parts = urlsplit(url or "")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if url and not valid:
        raise StartupError("--searxng must be a full URL, such as http://127.0.0.1:8888")
