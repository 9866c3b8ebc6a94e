"""Editing, deleting and retrying, and that neither they nor a second tab lose anything."""

import json

from playwright.sync_api import expect

from tests.coordinator.dashboard.chatting import exchange, refuse, said
from tests.support.models import ROOT
from tutti_proto import generation_pb2 as pb

STORE = """record => new Promise(done => {
  indexedDB.open("tutti").onsuccess = ({ target }) => {
    const writing = target.result.transaction("conversations", "readwrite");
    writing.objectStore("conversations").put(record);
    writing.oncomplete = done;
  };
})"""
KEEP_TOASTS = """() => {
  const later = setTimeout;
  window.setTimeout = (action, ms) => later(action, ms >= 5000 ? 600000 : ms);
}"""
FILL_STORAGE = """() => {
  const { put } = IDBObjectStore.prototype;
  window.full = true;
  IDBObjectStore.prototype.put = function (record) {
    if (window.full) throw new DOMException("", "QuotaExceededError");
    return put.call(this, record);
  };
}"""


def test_edits_and_retries_are_branches_that_outlast_the_page(worker, visit):
    tab = visit()
    exchange(tab, worker, "One", "1")
    exchange(tab, worker, "Two", "2")
    tab.edit(tab.button("Edit message").first, "Uno")
    assert said(worker.answer(content="I")) == ["Uno"]
    expect(tab.texts).to_have_text(["Uno", "I"])
    expect(tab.button("Edit message")).to_be_focused()

    tab.button("Previous version").press("Enter")
    expect(tab.texts).to_have_text(["One", "1", "Two", "2"])
    expect(tab.button("Previous version")).to_be_focused()
    tab.button("Retry").last.click()
    assert said(worker.answer(content="II")) == ["One", "1", "Two"]
    expect(tab.answer).to_have_text("II")
    tab.wait_for_end()
    tab.edit(tab.button("Edit reply").last, "Zwei")
    expect(tab.reply).to_contain_text("ZweiEdited.3 / 3")
    assert said(exchange(tab, worker, "Three", "3")) == ["One", "1", "Two", "Zwei", "Three"]

    tab.reload()
    expect(tab.texts).to_have_text(["One", "1", "Two", "Zwei", "Three", "3"])
    tab.button("Previous version").last.click()
    expect(tab.answer).to_have_text("II")
    tab.page.keyboard.press("Enter")
    expect(tab.texts).to_have_text(["One", "1", "Two", "2"])
    tab.button("Next version").first.click()
    expect(tab.texts).to_have_text(["Uno", "I"])


def test_any_message_can_be_deleted_and_brought_back(worker, visit):
    tab = visit()
    exchange(tab, worker, "One", "1")
    exchange(tab, worker, "Two", "2")
    tab.button("Delete reply").first.dblclick(delay=100)
    expect(tab.texts).to_have_text(["One", "Two", "2"])
    tab.button("Undo").click()
    expect(tab.texts).to_have_text(["One", "1", "Two", "2"])
    tab.button("Delete message").first.press("Enter")
    expect(tab.message).to_be_focused()
    tab.button("Delete reply").last.click()
    expect(tab.texts).to_have_text(["1", "Two"])
    tab.button("Retry").click()
    assert said(worker.answer(content="Again")) == ["1", "Two"]
    expect(tab.answer).to_have_text("Again")
    tab.wait_for_end()
    tab.reload()
    expect(tab.texts).to_have_text(["1", "Two", "Again"])


def test_deletions_can_be_undone_in_any_order_and_by_keyboard(worker, visit):
    tab = visit()
    tab.page.evaluate(KEEP_TOASTS)
    for answer in "123":
        exchange(tab, worker, "Same", answer)
        expect(tab.answer).to_have_text(answer)  # until then, the page may show the turn before
        tab.wait_for_end()
    whole = ["Same", "1", "Same", "2", "Same", "3"]
    for name, left in (("Delete message", 5), ("Delete reply", 4), ("Delete message", 3)):
        tab.button(name).nth(1).press("Enter")
        expect(tab.texts).to_have_count(left)
    expect(tab.button("Undo")).to_have_count(3)
    tab.page.keyboard.press("Control+z")
    expect(tab.texts).to_have_text(["Same", "1", "Same", "3"])
    tab.button("Undo").first.click()
    expect(tab.texts).to_have_text(whole)
    tab.reload()
    expect(tab.texts).to_have_text(whole)


def test_a_message_that_is_too_long_can_be_edited_or_deleted(worker, visit):
    def overflow():
        tab.send("long" * 5000)
        refuse(worker, "prompt is too long: 5000 tokens > 4096 maximum", pb.FAILURE_KIND_TOO_LONG)
        expect(tab.reply.get_by_role("alert")).to_contain_text("maximum. Edit or delete a message")

    tab = visit()
    overflow()
    expect(tab.page.get_by_role("meter")).to_have_text("~5,000 / 4,096")
    tab.edit(tab.button("Edit message"), "Short")
    assert said(worker.answer(content="Fine")) == ["Short"]
    expect(tab.answer).to_have_text("Fine")
    tab.wait_for_end()
    overflow()
    tab.button("Delete message").last.click()
    expect(tab.page.get_by_role("alert")).to_have_count(0)
    assert said(exchange(tab, worker, "Next", "Yes")) == ["Short", "Fine", "Next"]


def test_a_retry_that_fails_leaves_the_answer(worker, visit):
    tab = visit()
    exchange(tab, worker, "One", "Good")
    tab.page.route("**/api/dashboard/chat", lambda route: route.abort(), times=1)
    tab.button("Retry").click()
    expect(tab.reply.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(tab.answer).to_have_text("Good")
    expect(tab.button("Previous version")).to_have_count(0)

    tab.button("Retry").click()
    worker.say(request := worker.accept(), tokens=[1], content="Half")
    worker.say(request, failure=pb.Failure(kind=pb.FAILURE_KIND_INVALID, message="No good"))
    expect(tab.reply).to_contain_text("HalfNo good")
    tab.reload()
    tab.button("Previous version").click()
    expect(tab.answer).to_have_text("Good")


def test_two_tabs_in_one_conversation_keep_both_replies(worker, visit):
    first = visit()
    first.send("One")
    worker.say(slow := worker.accept(), tokens=[1], content="Slow")
    expect(first.answer).to_have_text("Slow")
    second = visit(first.path)
    exchange(second, worker, "Two", "Quick")
    second.button("Title and instructions").click()
    second.page.get_by_label("Title", exact=True).fill("Renamed")
    worker.say(slow, tokens=[1], content=" and done")
    worker.finish(slow)
    expect(first.button("Send")).to_be_visible()
    for tab in (first, second, visit(first.path)):
        expect(tab.texts).to_have_text(["One", "Slow and done", "Two", "Quick"])
        expect(tab.titles).to_have_text(["Renamed"])
        expect(tab.page.locator(".ending")).to_have_count(0)


def test_importing_a_file_again_makes_no_more_copies(worker, visit):
    tab = visit()
    exchange(tab, worker, "One", "1")
    exported = tab.download("Export all conversations")
    tab.import_(exported)
    expect(tab.titles).to_have_count(1)
    exchange(tab, worker, "Two", "2")
    for _ in range(3):
        tab.import_(exported)
        tab.page.reload()
        expect(tab.titles).to_have_count(2)

    file = json.loads(exported)
    question, reply = file["conversations"][0]["messages"]
    question["parent"] = reply["id"]
    tab.import_(json.dumps(file))
    expect(tab.page.get_by_role("status")).to_contain_text("Skipped 1")


def test_a_stored_conversation_of_the_first_release_opens_and_branches(worker, visit):
    exported = (ROOT / "tests/released/conversations.json").read_text()
    (record,) = json.loads(exported)["conversations"]
    tab = visit(f"/#/chat/{record['id']}")
    expect(tab.message).to_be_visible()
    tab.page.evaluate(STORE, record)
    tab.page.reload()
    tab.import_(exported)
    expect(tab.titles).to_have_count(1)
    tab.edit(tab.button("Edit reply"), "Sixteen【1†L3】")
    expect(tab.answer.get_by_role("link")).to_have_text("127.0.0.1")
    tab.reload()
    tab.button("Previous version").click()
    expect(tab.page.locator(".question")).to_have_text(["Highest tide?", "And the lowest?"])
    expect(tab.reply.get_by_role("alert")).to_contain_text("No good")


def test_a_conversation_that_did_not_fit_is_stored_once_there_is_room(worker, visit):
    tab = visit()
    tab.page.evaluate(KEEP_TOASTS)
    exchange(tab, worker, "Old", "1")
    tab.flush()
    tab.page.evaluate(FILL_STORAGE)
    tab.page.get_by_role("link", name="New chat").click()
    expect(tab.texts).to_have_count(0)
    exchange(tab, worker, "New", "2")
    expect(tab.page.get_by_text("conversation was not saved (QuotaExceededError)")).to_be_visible()
    tab.page.evaluate("window.full = false")
    tab.button("Delete Old").press("Enter")
    tab.flush()  # the deletion, after which the conversation is written
    tab.reload()
    expect(tab.titles).to_have_text(["New"])
    expect(tab.texts).to_have_text(["New", "2"])
