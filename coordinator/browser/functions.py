"""The tools that a card declares. Each answers in JSON."""

from coordinator.api.wire import json_text
from coordinator.browser.arguments import Arguments
from coordinator.browser.links import without_links
from coordinator.browser.results import BrowseError, Page, Result, Source
from coordinator.browser.web import Web

_DEFAULT_RESULTS = 5
PART_CHARACTERS = 6000


async def web_search(web: Web, arguments: Arguments) -> Result:
    query = arguments.text("query", "q")
    hits = await web.search(
        query, arguments.number("max_results", "topn", default=_DEFAULT_RESULTS)
    )
    answer: dict[str, object] = {"query": query, "results": hits}
    if not hits:
        answer["note"] = "Nothing was found. Try other words."
    return Result(text=json_text(answer), action="search", target=query, sources=hits)


async def open_url(web: Web, arguments: Arguments) -> Result:
    page = await web.open(arguments.text("url", "id"))
    answer = {"status": page.status, "content_type": page.content_type}
    return Result(
        text=json_text({"url": page.url, "title": page.title, **answer}),
        action="open",
        target=page.url,
        failed=page.status >= 400,
        sources=(_source(page),) if page.status < 400 else (),
    )


async def extract_page(web: Web, arguments: Arguments) -> Result:
    start = max(arguments.number("offset", default=0), 0)
    page, marked = await web.read(arguments.text("url", "id"))
    text = without_links(marked)
    if start >= len(text):
        raise BrowseError(f"`offset` is past the end: the page has {len(text)} characters.")
    end = _part_end(text, start)
    answer: dict[str, object] = {"url": page.url, "title": page.title, "length": len(text)}
    if end < len(text):
        answer["next_offset"] = end
    elif page.truncated:
        answer["note"] = "The page goes on, but is too large to read further."
    answer["text"] = text[start:end]
    return Result(text=json_text(answer), action="read", target=page.url, sources=(_source(page),))


def _part_end(text: str, start: int) -> int:
    """At a line's end, if there is one in the second half."""
    end = start + PART_CHARACTERS
    if end >= len(text):
        return len(text)
    return text.rfind("\n", start + PART_CHARACTERS // 2, end) + 1 or end


def _source(page: Page) -> Source:
    return Source(page.url, page.title)
