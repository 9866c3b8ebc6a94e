"""What goes with a message, and what the page and its export say of the reply."""

import re

import pytest
from playwright.sync_api import expect

from tests.coordinator.dashboard.chatting import exchange, make_call, said
from tests.support.attachments import circle, pdf, typed
from tests.support.fake_site import article
from tutti_proto import generation_pb2 as pb

GIVE = """(target, [type, name, bytes]) => {
  const files = new DataTransfer();
  files.items.add(new File([new Uint8Array(bytes)], name));
  const options = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
  target.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""


def attach(tab, name, data, media_type):
    with tab.page.expect_file_chooser() as opened:
        tab.button("Attach files").press("Enter")
    opened.value.set_files({"name": name, "mimeType": media_type, "buffer": data})


def test_files_are_attached_by_button_paste_and_drop_and_are_kept(fakes, visit):
    worker, tab = fakes.worker("node", vision=True), visit()
    names = tab.page.get_by_label("Attachments").locator(".clipped")
    attach(tab, "red.png", circle(), "image/png")
    expect(names).to_have_count(1)
    tab.message.evaluate(GIVE, ["paste", "notes.txt", list("Café\r\nau lait".encode("utf-16"))])
    tab.page.locator(".welcome").evaluate(GIVE, ["drop", "paper.pdf", list(pdf(typed("Neap")))])
    tab.message.evaluate(GIVE, ["drop", "wrong.txt", [65]])
    tab.button("Remove wrong.txt").click()
    expect(names).to_have_count(3)
    tab.page.reload()
    expect(names).to_have_text(["red.png", "notes.txt", "paper.pdf"])
    expect(tab.page.locator(".attachments img")).to_have_js_property("naturalWidth", 256)

    (question,) = exchange(tab, worker, "Well?", "Red").chat.messages
    assert question.content == "notes.txt\nCafé\nau lait\npaper.pdf\nNeap\nWell?"
    assert [image.data for image in question.images] == [circle()]
    tab.reload()
    assert exchange(tab, worker, "Sure?", "Yes").chat.messages[0].content == question.content

    exported = tab.download("Export all conversations")
    tab.button("Delete Well?").press("Enter")
    tab.import_(exported)
    tab.titles.click()
    tab.button("Edit message").first.click()
    tab.button("Remove paper.pdf").click()
    tab.button("Save and send").click()
    (edited,) = worker.answer().chat.messages
    assert (edited.content, edited.images[0].data) == ("notes.txt\nCafé\nau lait\nWell?", circle())


def test_a_file_that_cannot_be_used_is_named_and_ends_nothing(worker, visit):
    tab = visit()
    attach(tab, "empty.txt", b"", "text/plain")
    expect(tab.page.get_by_role("status")).to_contain_text(
        "empty.txt was not attached: it is empty"
    )
    tab.message.evaluate(GIVE.replace("(bytes)", "(25e6)"), ["drop", "huge.txt", []])
    expect(tab.page.get_by_role("status")).to_contain_text("may take 24 MB in all")
    attach(tab, "red.png", circle(), "image/png")
    expect(tab.page.locator(".composer")).to_contain_text("m reads only text")
    tab.button("Send").click()
    expect(tab.reply.get_by_role("alert")).to_contain_text(
        "image in red.png: this model reads only"
    )
    expect(tab.titles).to_have_text(["red.png"])
    assert "was left out" in said(exchange(tab, worker, "Never mind", "Fine"))[0]
    expect(tab.reply.locator(".ending")).to_have_text(re.compile("image in red.png"))


def test_temperature_and_the_token_limit_are_the_conversations(worker, visit):
    tab = visit()
    temperature, limit = (tab.page.get_by_label(name) for name in ("Temperature", "Token limit"))
    tab.button("Generation settings").click()
    temperature.press_sequentially("0.05")
    limit.fill("64")
    tab.page.reload()
    request = exchange(tab, worker, "One", "1")
    assert (request.sampling.temperature, request.max_tokens) == (pytest.approx(0.05), 64)

    tab.button("Generation settings").click()
    temperature.fill("0")
    limit.fill("-3")
    expect(tab.page.locator("#sampling")).to_contain_text("A whole number from 1 is needed")
    request = exchange(tab, worker, "Two", "2")
    assert (request.sampling.HasField("temperature"), request.sampling.temperature) == (True, 0)
    assert not request.HasField("max_tokens")
    assert not exchange(visit(), worker, "New", "3").sampling.HasField("temperature")


def test_the_context_and_the_sources_of_the_cache_are_shown(worker, visit):
    tab = visit()
    meter = tab.page.get_by_role("meter", name="Context")
    expect(meter).to_have_text("0 / 4,096")
    tab.send("One")
    worker.say(request := worker.accept(), tokens=[1], content="Two")
    worker.finish(request, completion_tokens=997, cached_tokens=3, cache_sources={"peer": 2})
    expect(meter).to_have_text("1,000 / 4,096")
    expect(tab.reply).to_contain_text("3 of 3 cached (1 on the device, 2 from another node)")
    tab.message.fill("four" * 100)
    expect(meter).to_have_text("~1,100 / 4,096")


def test_sources_leave_out_what_did_not_open(worker, site, visit):
    good, gone = site.serve("/good", article("Good", "Some words")), f"{site.url}/gone"
    site.finds((good, "Good", ""), (gone, "Gone", ""))
    tab = visit()
    tab.switch("Browse").click()
    for opened, listed in [([], ["Good", "Gone"]), ([gone], []), ([gone, good], ["Good"])]:
        tab.send(f"Open {len(opened)}")
        make_call(worker, "web_search", query="tides")
        for url in opened:
            make_call(worker, "browser.open", id=url)
        worker.answer()
        tab.wait_for_end()
        expect(tab.reply.get_by_label("Sources").locator("b")).to_have_text(listed)


def test_the_markdown_export_says_all_that_the_page_does(worker, site, visit):
    url = site.serve("/page", article("Page", "Some words"))
    tab = visit()
    tab.button("Title and instructions").click()
    tab.page.get_by_label("Instructions", exact=True).fill("Be brief.")
    tab.switch("Browse").click()
    tab.send("Read")
    make_call(worker, "extract_page", "Let me\n\nlook", url=url)
    worker.say(request := worker.accept(), tokens=[1], content="```py\nhalf")
    expect(tab.answer).to_contain_text("half")
    tab.button("Stop").click()
    tab.wait_for_end()
    tab.send("More")
    worker.say(request := worker.accept(), tokens=[1], content="Long")
    worker.finish(request, pb.FINISH_REASON_LENGTH)
    tab.wait_for_end()
    tab.send("Last")
    worker.say(worker.accept(), failure=pb.Failure(kind=pb.FAILURE_KIND_INVALID, message="No <b>"))
    tab.wait_for_end()
    assert tab.download("Export as Markdown").split("\n\n") == [
        *("# Read", "## Instructions", "Be brief.", "## You", "Read", "## m"),
        "> **Reasoning**\n> \n> Let me\n> \n> look",
        *(f"- Read {url}", "```py\nhalf\n```", "*Stopped.*", "Sources:", f"- <{url}>"),
        *("## You", "More", "## m", "Long"),
        "*Cut off: the reply reached the model\u2019s context or token limit.*",
        *("## You", "Last", "## m", "**Error:** No \\<b\\>\n"),
    ]
