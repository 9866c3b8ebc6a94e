"""Runs one browser call of a model."""

from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial

from coordinator.browser.native import NativeBrowser
from coordinator.browser.results import BrowseError, CallResult, Visit, json_text
from coordinator.browser.tools import ACTIONS, Arguments, extract_page, open_url, web_search
from coordinator.browser.web import Web
from coordinator.settings import Settings
from tutti_proto.ipc import JobError


class Browser:
    """Holds no conversation: a caller keeps each result's `visit`, and passes them in order."""

    def __init__(self, settings: Settings) -> None:
        self._web = Web(settings)
        self.download = self._web.download

    async def run(self, name: str, arguments: str, visits: Sequence[Visit] = ()) -> CallResult:
        """Never raises: a failure is a result, whose text tells the model what to try next."""
        native = NativeBrowser(self._web, visits)
        tools: dict[str, Callable[[Arguments], Awaitable[CallResult]]] = {
            "web_search": partial(web_search, self._web),
            "open_url": partial(open_url, self._web),
            "extract_page": partial(extract_page, self._web),
            "browser.search": native.search,
            "browser.open": native.open,
            "browser.find": native.find,
        }
        target = ""
        try:
            if name not in tools:
                raise BrowseError(f"There is no tool {name!r:.80}. Use {', '.join(ACTIONS)}.")
            given = Arguments(arguments)
            asked = given.get("query", "q", "pattern", "url", "id")
            target = asked[:200] if isinstance(asked, str) else ""
            return await tools[name](given)
        except JobError as error:
            text = json_text({"error": str(error)})
            return CallResult(
                text=text, action=ACTIONS.get(name, "open"), target=target, failed=True
            )


@cache
def browser_for(settings: Settings) -> Browser:
    """A coordinator's one browser, so that all of its routes share the pages and the limits."""
    return Browser(settings)
