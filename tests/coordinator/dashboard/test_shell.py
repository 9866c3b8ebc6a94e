"""The page under real hands: double-clicks, reloads, focus, touch, scripts and signing out."""

import time

import pytest
from playwright.sync_api import expect

from tests.coordinator.dashboard.chatting import exchange, said
from tests.coordinator.dashboard.chromium import PHONE
from tests.support.processes import Coordinator

KEY = "user-key"
HEBREW = "שלום עולם"


@pytest.fixture(scope="module")
def coordinator():
    with Coordinator("--api-key", KEY, key=KEY) as started:
        yield started


@pytest.fixture
def enter(visit):
    def signed_in(**options):
        tab = visit(**options)
        tab.page.get_by_label("Remember").check()
        tab.page.get_by_label("Key").fill(KEY)
        tab.button("Sign in").click()
        return tab

    return signed_in


def new_chat(tab):
    tab.page.get_by_role("link", name="New chat").click()
    expect(tab.texts).to_have_count(0)


def test_a_double_click_counts_once(worker, enter):
    tab = enter()
    for title in ("One", "Two", "Three"):
        new_chat(tab)
        exchange(tab, worker, title, "Yes")
    tab.button("Delete Two").dblclick(delay=100)
    expect(tab.titles).to_have_text(["Three", "One"])
    expect(tab.titles.last).to_be_focused()

    tab.message.fill("Go on")
    tab.button("Send").dblclick(delay=100)
    worker.answer(content="To the end")
    tab.wait_for_end()
    expect(tab.answer).to_have_text("To the end")
    expect(tab.reply.locator(".ending")).to_have_count(0)
    expect(tab.titles).to_have_count(2)


def test_the_focus_is_never_lost(worker, enter):
    tab = enter()
    tab.message.fill("One")
    for name in ("Send", "Retry"):
        tab.button(name).press("Enter")
        worker.say(worker.accept(), tokens=[1], content=name)
        expect(tab.answer).to_have_text(name)
        expect(tab.message).to_be_focused()
        tab.button("Stop").press("Enter")
        tab.wait_for_end()
        expect(tab.message).to_be_focused()
    tab.button("Edit reply").press("Enter")
    tab.page.get_by_label("Edited text").press("Escape")
    expect(tab.button("Edit reply")).to_be_focused()
    tab.button("Delete One").press("Enter")
    expect(tab.message).to_be_focused()
    tab.button("Undo").press("Enter")
    expect(tab.message).to_be_focused()


def test_what_is_being_written_outlasts_a_reload(worker, enter, visit):
    tab = enter()
    exchange(tab, worker, "One", "1")
    path, other = tab.path, visit(tab.path)
    tab.button("Edit message").click()
    tab.page.get_by_label("Edited text").fill("Half edited")
    tab.message.fill("Mine")
    other.message.fill("The other's")
    new_chat(tab)
    tab.message.fill("New\nchat")
    tab.page.reload()
    expect(tab.message).to_have_value("New\nchat")
    tab.titles.click()
    expect(tab.message).to_have_value("Mine")
    expect(tab.page.get_by_label("Edited text")).to_have_value("Half edited")
    other.page.close()
    expect(visit(path).message).to_have_value("The other's")
    exchange(tab, worker, "Sent", "2")
    tab.page.reload()
    expect(tab.message).to_have_value("")


def test_a_search_follows_the_conversations(worker, enter):
    tab = enter()
    exchange(tab, worker, "One", "1")
    tab.page.get_by_role("searchbox").fill("CAFE")
    expect(tab.page.get_by_text("Nothing matches")).to_be_visible()
    exchange(tab, worker, "Where?", "In a café")
    expect(tab.titles).to_have_text(["One"])
    new_chat(tab)
    exchange(tab, worker, "Cafe", "Yes")
    expect(tab.titles).to_have_text(["Cafe", "One"])


def test_each_block_runs_in_its_own_direction_and_aligned_has_lines(worker, enter):
    tab = enter()
    formula = r"$$\begin{aligned} a &= b \\ c + e &= d \end{aligned}$$"
    exchange(
        tab, worker, HEBREW, f"`x` {HEBREW}\n\nEnglish\n\n- مرحبا\n\n```\n{HEBREW}\n```\n{formula}"
    )
    expect(tab.answer.locator("mtr")).to_have_count(2)
    tab.message.fill(HEBREW)
    for selector in (".question", ".answer p", ".answer li", "#message", ".conversations .clipped"):
        expect(tab.page.locator(selector).first).to_have_css("direction", "rtl")
    for selector in ("p", "pre", "math"):
        expect(tab.answer.locator(selector).last).to_have_css("direction", "ltr")
    upper, lower = (sign.bounding_box() for sign in tab.answer.get_by_text("=").all())
    assert (upper["x"], upper["y"] < lower["y"]) == (pytest.approx(lower["x"], abs=1), True)


def test_a_phone_breaks_lines_keeps_the_focus_and_counts_a_double_tap_once(worker, enter):
    tab = enter(**PHONE)
    tab.message.press_sequentially("a\nb")
    tab.button("Send").tap()
    assert said(worker.answer()) == ["a\nb"]
    tab.wait_for_end()

    tab.message.fill("More")
    box = tab.button("Send").bounding_box()
    expect(tab.button("Send")).to_be_enabled()
    # With their own times, since a busy machine would deliver two taps too far apart.
    screen, now = tab.page.context.new_cdp_session(tab.page), time.time()
    finger = {"x": box["x"] + 9, "y": box["y"] + 9}
    for index, (kind, points) in enumerate([("touchStart", [finger]), ("touchEnd", [])] * 2):
        touch = {"type": kind, "touchPoints": points, "timestamp": now + index * 0.05}
        screen.send("Input.dispatchTouchEvent", touch)
    worker.answer(content="Whole")
    tab.wait_for_end()
    expect(tab.answer).to_have_text("Whole")

    tab.button("Menu").press("Enter")
    expect(tab.page.get_by_role("link", name="New chat")).to_be_focused()
    tab.page.keyboard.press("Escape")
    expect(tab.button("Menu")).to_be_focused()
    tab.button("Edit message").first.press("Enter")
    expect(tab.button("Save and send")).to_be_in_viewport(ratio=1)
    overflow = "all => all.map(each => each.scrollWidth - each.clientWidth)"
    assert set(tab.page.locator("html, .scroller, .composer").evaluate_all(overflow)) == {0}


def test_the_sign_in_page_gives_the_coordinators_advice(coordinator, visit):
    refusal = coordinator.http.get("/api/cluster", headers={"Authorization": ""}).json()
    advice = refusal["error"]["message"].replace("`", "")
    expect(visit().page.locator(".advice")).to_have_text(advice)


def test_signing_out_reaches_every_tab_and_offers_to_remove_the_conversations(worker, enter, visit):
    first = enter()
    exchange(first, worker, "Private", "Yes")
    first.message.fill("Unsent")
    second = visit()
    second.send("Running")
    request = worker.accept()
    first.button("Sign out").click()
    assert worker.cancels() == request.id
    for tab in (first, second):
        expect(tab.page.get_by_label("Key")).to_be_visible()
        expect(tab.page.get_by_label("Signed out")).to_contain_text("holds 2 conversations")

    first.button("Remove conversations from this device").click()
    for tab in (first, second):
        expect(tab.page.get_by_label("Signed out")).to_have_count(0)
    next_person = enter()
    expect(next_person.message).to_have_value("")
    expect(next_person.titles).to_have_count(0)
    stored = "JSON.stringify([localStorage, sessionStorage])"
    assert "Unsent" not in first.page.evaluate(stored)
