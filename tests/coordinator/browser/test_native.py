import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.browser.links import LINK, link
from coordinator.browser.native import page_display
from coordinator.browser.results import Page, PageRef
from tests.support.fake_site import article


@pytest.fixture
def guide(site):
    notes = [
        f"Note {n} tells how the water at station {n * 7} behaves in spring." for n in range(200)
    ]
    notes[0] += ' See <a href="/moon">the Moon</a> and <a href="http://other.test/">elsewhere</a>.'
    notes[150] += " Its record range is Sixteen Metres in all."
    site.serve("/moon", article("The Moon", "It pulls."))
    url = site.serve("/guide", article("Tide guide", *notes))
    site.finds((url, "Tide guide", "All about tides"))
    return url


def test_search_results_are_numbered_links(guide, call):
    assert call("browser.search", query="tides", topn=10.0, source="web").text == (
        "[0] tides\n**viewing lines [0 - 3] of 3**\n\n"
        "L0: \nL1: # Search Results\nL2: \nL3:   * 【0†Tide guide†127.0.0.1】 All about tides"
    )


def test_a_model_follows_links_scrolls_and_goes_back(guide, call):
    call("browser.search", query="tides")
    page = call("browser.open", id=0)
    assert page.text.startswith(f"[1] Tide guide ({guide})\n**viewing lines [0 - ")
    assert "【0†the Moon】" in page.text
    assert "【1†elsewhere†other.test】" in page.text
    assert "Note 199" not in page.text
    assert page.sources == (PageRef(guide, "Tide guide"),)

    scrolled = call("browser.open", loc=150, num_lines=2).text.splitlines()
    assert [line[:5] for line in scrolled] == ["[2] T", "**vie", "", "L150:", "L151:"]
    assert "It pulls." in call("browser.open", cursor=1, id="0").text
    assert call("browser.open", cursor=0, id=0).text.startswith("[4] Tide guide")


def test_find_ignores_case_and_line_ends_and_its_links_lead_to_the_match(guide, call):
    call("browser.open", id=guide)
    found = call("browser.find", pattern="in spring. its record range is sixteen metres").text
    assert found.startswith("[1] Find results for text: `in spring. its record")
    assert found.count("†match at L") == 1
    assert "Note 150" in call("browser.open", id=0).text
    assert "No `find` results" in call("browser.find", pattern="kraken", cursor=0).text


def test_the_source_can_be_viewed_and_searched(guide, call):
    call("browser.open", url=guide)
    assert "<!doctype html>" in call("browser.open", view_source=True).text
    assert "match at" in call("browser.find", pattern="tracker()").text
    assert "tracker()" in call("browser.open", id=0).text


def test_mistakes_are_explained_and_take_no_cursor(guide, call):
    assert "No page is open" in call("browser.open", id=0).text
    call("browser.search", query="tides")
    assert "Open a result first" in call("browser.find", pattern="x").text
    assert "ids run from 0 to 0" in call("browser.open", id=5).text
    assert "Cursors run from 0 to 0" in call("browser.open", cursor=3).text
    assert "past the page's last line" in call("browser.open", id=0, loc=9999).text
    assert call("browser.open", id=0).text.startswith("[1] ")


@given(
    st.lists(st.sampled_from(["word ", " ", "\n", "字" * 70, "【", link(0, "a b " * 9)])).map(
        "".join
    )
)
def test_wrapping_loses_nothing_and_splits_no_link(text):
    page = Page("http://a.test/", 200, "text/html", "", text, ["http://a.test/b"], False)
    lines = page_display(page, text).lines[2:]
    assert "".join(lines) == text.replace("\n", "")
    assert sum(len(LINK.findall(line)) for line in lines) == len(LINK.findall(text))
    assert all(len(line) <= 90 for line in lines)
