import json

import pytest

from coordinator.browser.results import PageRef
from coordinator.browser.tools import PART_CHARACTERS, is_browser_call
from tests.support.fake_site import Site, article
from tutti_proto.ipc import JobError


def test_search_open_and_extract(site, call):
    url = site.serve("/fundy", article("Bay of Fundy", 'Its <a href="/tides">tides</a> are high.'))
    site.finds((url, "Bay of Fundy", "High tides"))

    found = call("web_search", query="highest tides")
    hit = {"url": url, "title": "Bay of Fundy", "snippet": "High tides"}
    assert json.loads(found.text) == {"query": "highest tides", "results": [hit]}
    assert found.sources == (PageRef(**hit),)

    opened = json.loads(call("open_url", url=site.redirect("/bay", "/fundy")).text)
    assert opened == {"url": url, "title": hit["title"], "status": 200, "content_type": "text/html"}

    requests = len(site.requests)
    read = call("extract_page", url=url)
    assert "Its tides are high." in json.loads(read.text)["text"]
    assert (read.sources, len(site.requests)) == ((PageRef(url, "Bay of Fundy"),), requests)


def test_a_long_page_is_read_in_parts_that_add_up(site, call):
    text = "".join(f"Line {number} é\n" for number in range(2000))
    url, offset, parts = site.serve("/long.txt", text, "text/plain"), 0, []
    while offset is not None:
        answer = json.loads(call("extract_page", url=url, offset=offset).text)
        parts.append(answer["text"])
        offset = answer.get("next_offset")
    assert "".join(parts) == text
    assert all(len(part) <= PART_CHARACTERS and part.endswith("\n") for part in parts)
    assert "past the end" in call("extract_page", url=url, offset=len(text)).text


def test_open_url_reports_pages_that_cannot_be_read(site, call):
    pdf = site.serve("/paper", b"%PDF", "application/pdf")
    assert json.loads(call("open_url", url=pdf).text)["content_type"] == "application/pdf"
    missing = call("open_url", url=f"{site.url}/missing")
    assert (missing.failed, json.loads(missing.text)["status"]) == (True, 404)


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ({"body": "Gone", "status": 410}, "answered HTTP 410"),
        ({"body": b"%PDF", "kind": "application/pdf"}, "is application/pdf"),
        ({"body": "<script>draw()</script>"}, "may need JavaScript"),
    ],
)
def test_a_page_without_text_is_a_result_to_act_on(site, call, page, words):
    result = call("extract_page", url=site.serve(f"/{words[-3:]}", **page))
    assert result.failed
    assert words in json.loads(result.text)["error"]


def test_only_the_allowed_host_is_reached(call):
    with Site() as inside:
        assert "not on the public internet" in call("open_url", url=inside.url).text
        assert inside.requests == []


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("web_search", "", "`query` must be a string"),
        ("web_search", '{"query": ["a"]}', "`query` must be a string"),
        ("web_search", '{"query": "a", "max_results": "many"}', "whole number"),
        ("web_search", json.dumps({"query": "a" * 5000}), "Shorten it"),
        ("open_url", '{"url": ', "valid JSON"),
        pytest.param("open_url", json.dumps({"n": [1] * 99_999}), "Shorten them", id="huge"),
        ("open_url", "[]", "not a JSON object"),
        ("open_url", "[" * 9999, "not a JSON object"),
        ("open_url", '{"url": "ftp://\\ud800"}', "not a valid URL"),
        ("python", "print(1)", "no tool 'python'. Use web_search"),
    ],
)
def test_a_bad_call_is_a_result_to_act_on(browser, name, arguments, words):
    result = browser(name, arguments)
    assert result.failed
    assert words in json.loads(result.text)["error"]


def test_browser_calls_are_told_by_name():
    assert [is_browser_call(n) for n in ("open_url", "browser.find", "python")] == [1, 1, 0]


def test_a_download_gives_any_file_behind_the_same_guards(site, run_in_browser):
    url = site.serve("/logo.png", b"\x89PNG\0\xff", "image/png")
    assert run_in_browser("download", site.redirect("/to", url), 6) == (
        "image/png",
        b"\x89PNG\0\xff",
    )
    with Site() as inside:
        for address, words in [
            (url, "is over 5 bytes"),
            (f"{site.url}/missing", "HTTP 404"),
            (site.redirect("/in", inside.url), "not on the public internet"),
            ("ftp://site.test/logo.png", "Only http"),
        ]:
            with pytest.raises(JobError, match=words):
                run_in_browser("download", address, 5)
        assert inside.requests == []
