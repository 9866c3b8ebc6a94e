import asyncio
import base64
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from ddgs.engines.duckduckgo import Duckduckgo

from coordinator.browser.browser import Browser
from coordinator.browser.results import BrowseError, PageRef
from coordinator.browser.search import search_ddgs, search_searxng
from coordinator.errors import StartupError
from coordinator.settings import Settings


@pytest.fixture
def engine(site, monkeypatch):
    """The real library, with one of its engines alone, which asks the test's site."""
    monkeypatch.setattr("ddgs.ddgs.ENGINES", {"text": {"duckduckgo": Duckduckgo}})
    monkeypatch.setattr(Duckduckgo, "search_url", f"{site.url}/engine")
    return lambda *page, **options: site.serve("/engine", *page, **options)


def test_the_library_is_the_default(engine):
    engine('<div class="body"><h2>Tides</h2><a href="https://a.test/">High water</a></div>')
    assert search_ddgs("tides", 3) == [PageRef("https://a.test/", "Tides", "High water")]
    engine("<p>Nothing</p>")
    assert search_ddgs("tides", 3) == []


def test_a_failure_of_the_library_is_explained(engine):
    engine("not gzip", Content_Encoding="gzip")
    with pytest.raises(BrowseError, match="The search failed"):
        search_ddgs("tides", 3)


@pytest.mark.parametrize("ending", ["", "/", "/search"])
def test_searxng_gets_the_query_as_text_and_its_login(site, ending):
    site.finds()
    asyncio.run(search_searxng(f"http://me:s%40fe@{site.host}{ending}", "a&format=csv é", 5))
    path, headers = site.requests[-1]
    assert parse_qs(urlsplit(path).query) == {"q": ["a&format=csv é"], "format": ["json"]}
    assert base64.b64decode(headers["Authorization"].split()[1]) == b"me:s@fe"


def test_hits_are_tidied(site):
    site.finds(
        ("javascript:x()", "Script", ""),
        ("https://a.test/", " A\n title", None),
        ("https://a.test/", "Again", ""),
        ("https://b.test/", None, "x" * 999),
        ("https://c.test/", "One too many", ""),
    )
    assert asyncio.run(search_searxng(site.url, "q", 2)) == [
        PageRef("https://a.test/", "A title"),
        PageRef("https://b.test/", "b.test", "x" * 400),
    ]


def test_searxng_failures_name_their_cure(site):
    site.serve("/search", "Forbidden", status=403)
    with pytest.raises(BrowseError, match=r"HTTP 403.*search\.formats"):
        asyncio.run(search_searxng(site.url, "q", 5))
    site.finds(unresponsive_engines=[["brave", "too many requests"]])
    with pytest.raises(BrowseError, match="engines failed"):
        asyncio.run(search_searxng(site.url, "q", 5))


@pytest.mark.parametrize(
    "url", ["searx.test", "ftp://searx.test", "http://searx.test:x", "http://"]
)
def test_a_bad_searxng_url_stops_the_start(url):
    with pytest.raises(StartupError, match="--searxng"):
        Browser(Settings(Path(), searxng=url))
