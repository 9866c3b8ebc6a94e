"""gpt-oss's own `browser.search`, `browser.open` and `browser.find`."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from coordinator.browser.arguments import Arguments
from coordinator.browser.display import (
    Display,
    Target,
    find_display,
    page_display,
    search_display,
)
from coordinator.browser.results import Action, BrowseError, Result, Source, Visit
from coordinator.browser.web import MAX_RESULTS, Web

_VIEW_SOURCE = "view-source:"


@dataclass(frozen=True)
class Tabs:
    """Each call that succeeds shows a page, whose cursor is the number of those before it."""

    web: Web
    visits: Sequence[Visit]

    async def search(self, arguments: Arguments) -> Result:
        query = arguments.text("query", "q")
        count = arguments.number("topn", "top_n", "max_results", default=MAX_RESULTS)
        hits = await self.web.search(query, count if count > 0 else MAX_RESULTS)
        return await self._show("search", Visit("search", query=query, hits=hits))

    async def open(self, arguments: Arguments) -> Result:
        start, count = arguments.number("loc"), arguments.number("num_lines")
        as_source = arguments.get("view_source") in (True, "true")
        if arguments.get("url", "id") is not None and not arguments.is_number("url", "id"):
            target = Target(arguments.text("url", "id"))
        elif (number := arguments.number("id")) >= 0:
            target = await self._follow(self._at(arguments), number)
        elif (here := self._at(arguments)).url and as_source:
            target = Target(here.url)
        else:
            return await self._show("open", here, max(start, 0), count)
        as_source = as_source or target.url.startswith(_VIEW_SOURCE)
        page, _ = await self.web.read(target.url.removeprefix(_VIEW_SOURCE), as_source)
        visit = Visit("source" if as_source else "page", page.url, page.title)
        return await self._show("open", visit, target.line if start < 0 else start, count)

    async def find(self, arguments: Arguments) -> Result:
        pattern, here = arguments.text("pattern", "query"), self._at(arguments)
        if here.kind == "search":
            raise BrowseError("`find` works in pages, not in search results. Open a result first.")
        url = _VIEW_SOURCE + here.url if here.kind == "source" else here.url
        return await self._show("find", Visit("find", url, here.title, pattern))

    def _at(self, arguments: Arguments) -> Visit:
        cursor, last = arguments.number("cursor"), len(self.visits) - 1
        if last < 0:
            raise BrowseError("No page is open. Search first, or give a full URL as `id`.")
        if cursor > last:
            raise BrowseError(f"There is no cursor {cursor}. Cursors run from 0 to {last}.")
        return self.visits[max(cursor, -1)]

    async def _follow(self, visit: Visit, number: int) -> Target:
        targets = (await self._display(visit)).targets
        if number >= len(targets):
            known = f"Its ids run from 0 to {len(targets) - 1}" if targets else "It has no links"
            raise BrowseError(f"That page has no link {number}. {known}.")
        return targets[number]

    async def _display(self, visit: Visit) -> Display:
        if visit.kind == "search":
            return search_display(visit.query, visit.hits)
        as_source = visit.kind == "source" or visit.url.startswith(_VIEW_SOURCE)
        page, text = await self.web.read(visit.url.removeprefix(_VIEW_SOURCE), as_source)
        display = await asyncio.to_thread(page_display, page, text)
        if visit.kind == "find":
            return await asyncio.to_thread(find_display, display, visit.url, visit.query)
        return display

    async def _show(self, action: Action, visit: Visit, start: int = 0, count: int = -1) -> Result:
        url = visit.url.removeprefix(_VIEW_SOURCE)
        return Result(
            text=(await self._display(visit)).view(len(self.visits), start, count),
            action=action,
            target=visit.query or url,
            sources=(Source(url, visit.title),) if url else visit.hits,
            visit=visit,
        )
