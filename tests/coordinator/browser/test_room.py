import asyncio
import json

from hypothesis import given
from hypothesis import strategies as st

from coordinator.browser.results import CallResult, PageRef, Visit, json_text
from coordinator.browser.room import ContextRoom
from coordinator.events import Usage

CONTEXT = 4096
TEXT = "Dense 潮汐潮汐潮汐\n" * 200 + 'Plain "words" here.\n' * 200
HITS = tuple(PageRef(f"https://a.test/{n}", "Title", "潮" * 200) for n in range(10))
PAGE = CallResult(
    text=json_text({"length": 9000, "next_offset": 100 + len(TEXT), "text": TEXT}), action="read"
)
SEARCH = CallResult(text=json_text({"results": HITS}), action="search", sources=HITS)
NATIVE = CallResult(text=TEXT, action="open", visit=Visit("page"))


def tokens(text):
    return sum(1 if letter.isascii() else 8 for letter in text) // 4


def fitted(results, used):
    async def count(text):
        return tokens(text)

    async def run():
        room = ContextRoom(CONTEXT, count)
        room.begin_round(Usage(prompt_tokens=used))
        return [await room.fit(each, len(results) - n) for n, each in enumerate(results)]

    return asyncio.run(run())


@given(
    st.lists(st.sampled_from([PAGE, SEARCH, NATIVE]), min_size=1, max_size=4), st.integers(0, 3800)
)
def test_a_rounds_results_leave_room_for_an_answer(results, used):
    assert sum(tokens(each.text) for each in fitted(results, used)) <= (CONTEXT - used) * 2 / 3


def test_what_is_cut_still_says_the_truth():
    page = json.loads(fitted([PAGE], 1000)[0].text)
    assert TEXT.startswith(page["text"])
    assert tokens(page["text"]) > 1400
    assert page["next_offset"] == 100 + len(page["text"])
    assert "context is full" in page["note"]

    (search,) = fitted([SEARCH], 1000)
    assert 0 < len(search.sources) == len(json.loads(search.text)["results"]) < len(HITS)
    (nothing,) = fitted([SEARCH], CONTEXT - 50)
    assert (nothing.failed, nothing.sources) == (True, ())


def test_what_fits_is_left_whole():
    short = CallResult(text=json_text({"text": "word " * 2000}), action="read")
    assert fitted([short], 0)[0] is short
