"""The hosted `web_search` tool: the browser's calls, as a response shows them."""

import re

from coordinator import browser
from coordinator.api.conversation import arguments_object
from coordinator.api.responses.items import Citation, WebAction, WebSearchCall, WebSource
from coordinator.api.responses.storage.record import WebResult
from coordinator.browser.results import Source, Visit
from coordinator.settings import Settings
from tutti_proto.generation_pb2 import ToolCall

MAX_CALLS = 30

# gpt-oss cites a page by its cursor. Other models write the address.
_CITED = re.compile(r"【(\d{1,6})†[^【】]{0,80}】|https?://[^\s<>\"【】\[\]]+")
_AFTER_A_URL = ".,;:!?'*`)"


class Searches:
    """One response's use of the web. What it finds is added to `lookups`."""

    def __init__(self, settings: Settings, lookups: dict[str, WebResult], most: int | None) -> None:
        self._settings = settings
        self._lookups = lookups
        self._calls_left = min(most or MAX_CALLS, MAX_CALLS)
        self._rounds_left = browser.MAX_ROUNDS

    @property
    def allowed(self) -> bool:
        return self._calls_left > 0 and self._rounds_left > 0

    def admit(self, calls: list[ToolCall]) -> list[ToolCall]:
        """Those of one round's calls that are within the limits."""
        admitted = calls[: self._calls_left] if self.allowed else []
        self._calls_left -= len(admitted)
        self._rounds_left -= 1
        return admitted

    async def run(self, call: ToolCall, item_id: str) -> WebSearchCall:
        visits = self._visits()
        result = await browser.browser_for(self._settings).run(call.name, call.arguments, visits)
        sources = tuple(Source(source.url, source.title) for source in result.sources)
        self._lookups[item_id] = WebResult(
            call.name, call.arguments, result.text, sources, result.visit
        )
        if result.action == "search":
            found = [WebSource(source.url) for source in sources]
            action = WebAction("search", query=result.target, sources=found)
        elif result.action == "find":
            url = sources[0].url if sources else ""
            action = WebAction("find_in_page", pattern=result.target, url=url)
        else:
            action = WebAction("open_page", url=result.target)
        return WebSearchCall(
            id=item_id, status="failed" if result.failed else "completed", action=action
        )

    def cite(self, text: str) -> list[Citation]:
        """The places where `text` names a page that a search or a visit gave."""
        if not self._lookups:
            return []
        titles = {s.url: s.title for lookup in self._lookups.values() for s in lookup.sources}
        cursors = dict(enumerate(visit.url for visit in self._visits()))
        citations = []
        for match in _CITED.finditer(text):
            url, end = cursors.get(int(match[1]), "") if match[1] else match[0], match.end()
            while not match[1] and url not in titles and url[-1] in _AFTER_A_URL:
                url, end = url[:-1], end - 1
            if url in titles:
                citations.append(Citation(url, titles[url], match.start(), end))
        return citations

    def _visits(self) -> list[Visit]:
        return [lookup.visit for lookup in self._lookups.values() if lookup.visit]


def pending(call: ToolCall, item_id: str) -> WebSearchCall:
    if not call.name.endswith("search"):
        return WebSearchCall(id=item_id, status="in_progress", action=WebAction("open_page"))
    query = arguments_object(call).get("query")
    action = WebAction("search", query=query if isinstance(query, str) else None)
    return WebSearchCall(id=item_id, status="in_progress", action=action)
