"""gpt-oss's own `browser.*` tools, laid out as in its training: numbered lines and links."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from coordinator.browser.links import LINK, escape_links, host_of, link, without_links
from coordinator.browser.results import Action, BrowseError, CallResult, Page, PageRef, Visit
from coordinator.browser.tools import Arguments
from coordinator.browser.web import MAX_RESULTS, Web

_VIEW_SOURCE = "view-source:"
_WIDTH = 80
_INDENT = 4
# What a line never splits: a link, or a word with its space.
_WORD = re.compile(rf"【\d+†[^】]*】 ?|[^ 【]{{1,{_WIDTH}}} ?|.")
_VIEW_CHARACTERS = 4000
_MAX_VIEW_CHARACTERS = 12_000
_MAX_MATCHES = 50
_MATCH_LINES = 4


@dataclass(frozen=True)
class LinkTarget:
    url: str
    line: int = 0


@dataclass(frozen=True)
class Display:
    heading: str
    lines: list[str]
    targets: list[LinkTarget]  # by link id

    def view(self, cursor: int, start: int, count: int) -> str:
        last = len(self.lines) - 1
        if start > last:
            raise BrowseError(f"`loc` is {start}, past the page's last line, {last}.")
        wanted = self.lines[start : start + count] if count > 0 else self.lines[start:]
        room = _MAX_VIEW_CHARACTERS if count > 0 else _VIEW_CHARACTERS
        shown = []
        for number, line in enumerate(wanted, start):
            shown.append(f"L{number}: {line}")
            if (room := room - len(shown[-1])) <= 0:
                break
        place = f"**viewing lines [{start} - {start + len(shown) - 1}] of {last}**"
        return "\n".join([f"[{cursor}] {self.heading}", place, "", *shown])


def page_display(page: Page, text: str) -> Display:
    home = host_of(page.url)

    def with_host(found: re.Match[str]) -> str:
        host = host_of(page.links[int(found[1])])
        return link(int(found[1]), found[2], "" if host == home else host)

    ending = "\n\n(The page goes on, but is too large to read further.)" if page.truncated else ""
    lines = _wrap(f"\nURL: {page.url}\n{LINK.sub(with_host, text)}{ending}")
    return Display(f"{page.title or home} ({page.url})", lines, [LinkTarget(u) for u in page.links])


def search_display(query: str, hits: tuple[PageRef, ...]) -> Display:
    entries = [
        f"  * {link(number, hit.title, host_of(hit.url))} {escape_links(hit.snippet)}"
        for number, hit in enumerate(hits)
    ]
    text = "\n".join(["", "# Search Results", "", *(entries or ["Nothing. Try other words."])])
    return Display(query, _wrap(text), [LinkTarget(hit.url) for hit in hits])


def find_display(page: Display, url: str, pattern: str) -> Display:
    """Case is ignored, and a match may run over the end of a line."""
    lines = [without_links(line) for line in page.lines]
    folded = [re.sub(r"\s+", " ", line.casefold()).lstrip() for line in lines]
    starts = list(accumulate(map(len, folded), initial=0))
    text, wanted = "".join(folded), " ".join(pattern.casefold().split())
    entries: list[str] = []
    targets: list[LinkTarget] = []
    number = 0
    while len(targets) < _MAX_MATCHES and (at := text.find(wanted, starts[number])) >= 0:
        while starts[number + 1] <= at:
            number += 1
        label = link(len(targets), f"match at L{number}")
        entries.append("\n".join([f"# {label}", *lines[number : number + _MATCH_LINES]]))
        targets.append(LinkTarget(url, max(number - _MATCH_LINES, 0)))
        number = min(number + _MATCH_LINES, len(lines))
    body = "\n\n".join(entries) or f"No `find` results for pattern: `{pattern}`"
    heading = f"Find results for text: `{pattern}` in `{page.heading}`"
    return Display(heading, body.split("\n"), targets)


def _wrap(text: str) -> list[str]:
    lines = []
    for paragraph in text.split("\n"):
        line = ""
        for word in _WORD.findall(paragraph) if len(paragraph) > _WIDTH else [paragraph]:
            if len(line) > _INDENT and len(line) + len(word) > _WIDTH:
                lines.append(line)
                line = ""
            line += word
        lines.append(line)
    return lines


@dataclass(frozen=True)
class NativeBrowser:
    """Each call that succeeds shows a page, whose cursor is the number of those before it."""

    web: Web
    visits: Sequence[Visit]

    async def search(self, arguments: Arguments) -> CallResult:
        query = arguments.text("query", "q")
        count = arguments.number("topn", "top_n", "max_results", default=MAX_RESULTS)
        hits = await self.web.search(query, count if count > 0 else MAX_RESULTS)
        return await self._show("search", Visit("search", query=query, hits=hits))

    async def open(self, arguments: Arguments) -> CallResult:
        start, count = arguments.number("loc"), arguments.number("num_lines")
        as_source = arguments.get("view_source") in (True, "true")
        if arguments.get("url", "id") is not None and not arguments.is_number("url", "id"):
            target = LinkTarget(arguments.text("url", "id"))
        elif (number := arguments.number("id")) >= 0:
            target = await self._follow(self._at(arguments), number)
        elif (here := self._at(arguments)).url and as_source:
            target = LinkTarget(here.url)
        else:
            return await self._show("open", here, max(start, 0), count)
        as_source = as_source or target.url.startswith(_VIEW_SOURCE)
        page, _ = await self.web.read(target.url.removeprefix(_VIEW_SOURCE), as_source)
        visit = Visit("source" if as_source else "page", page.url, page.title)
        return await self._show("open", visit, target.line if start < 0 else start, count)

    async def find(self, arguments: Arguments) -> CallResult:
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

    async def _follow(self, visit: Visit, number: int) -> LinkTarget:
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

    async def _show(
        self, action: Action, visit: Visit, start: int = 0, count: int = -1
    ) -> CallResult:
        url = visit.url.removeprefix(_VIEW_SOURCE)
        return CallResult(
            text=(await self._display(visit)).view(len(self.visits), start, count),
            action=action,
            target=visit.query or url,
            sources=(PageRef(url, visit.title),) if url else visit.hits,
            visit=visit,
        )
