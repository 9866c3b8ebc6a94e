"""The hosted `web_search` tool: the browser's calls, as a response shows them."""

import re

from coordinator.api.conversation import arguments_object
from coordinator.api.responses.items import Citation, WebAction, WebSearchCall, WebSource
from coordinator.api.responses.storage.record import WebResult
from coordinator.browser.results import CallResult, PageRef, Visit
from tutti_proto.generation_pb2 import ToolCall

# gpt-oss cites a page by its cursor. Other models write the address.
_CITED = re.compile(r"【(\d{1,6})†[^【】]{0,80}】|https?://[^\s<>\"【】\[\]]+")
_AFTER_A_URL = ".,;:!?'*`)"


class WebResults:
    """A conversation's hosted searches, by the ids of their items."""

    def __init__(self, results: dict[str, WebResult]) -> None:
        self._results = results

    def visits(self) -> list[Visit]:
        return [result.visit for result in self._results.values() if result.visit]

    def add(self, call: ToolCall, result: CallResult, item_id: str) -> WebSearchCall:
        sources = tuple(PageRef(source.url, source.title) for source in result.sources)
        stored = WebResult(call.name, call.arguments, result.text, sources, result.visit)
        self._results[item_id] = stored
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
        titles = {s.url: s.title for result in self._results.values() for s in result.sources}
        cursors = dict(enumerate(visit.url for visit in self.visits()))
        citations = []
        for match in _CITED.finditer(text) if titles else ():
            url, end = cursors.get(int(match[1]), "") if match[1] else match[0], match.end()
            while not match[1] and url not in titles and url[-1] in _AFTER_A_URL:
                url, end = url[:-1], end - 1
            if url in titles:
                citations.append(Citation(url, titles[url], match.start(), end))
        return citations


def pending_item(call: ToolCall, item_id: str) -> WebSearchCall:
    action = WebAction("open_page")
    if call.name.endswith("search"):
        query = arguments_object(call).get("query")
        action = WebAction("search", query=query if isinstance(query, str) else None)
    return WebSearchCall(id=item_id, status="in_progress", action=action)
