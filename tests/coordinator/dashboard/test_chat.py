"""The chat, with workers that say just what a test needs, when it needs it."""

import json
import re

import pytest
from playwright.sync_api import expect

from coordinator.browser.loop import MAX_ROUNDS
from tests.coordinator.dashboard.chatting import GPT_OSS, exchange, make_call, said
from tests.coordinator.dashboard.chromium import LAN_NAME
from tests.support.fake_site import article
from tests.support.models import ROOT
from tutti_proto import generation_pb2 as pb


def test_controls_follow_the_models_capabilities(fakes, worker, visit):
    toggleable = fakes.worker("node", "qwen", reasons=True, toggleable=True)
    generic = fakes.worker("node", "plain")
    fakes.worker("node", "embedder", embedding_size=8)
    tab = visit()
    controls = tab.page.locator(".controls").locator("label, button")
    expect(tab.page.locator("option")).to_have_text(["m", "plain", "qwen"])

    expect(controls).to_have_text(["Low", "Medium", "High", "Browse"])
    expect(tab.page.get_by_role("radio", name="Medium")).to_be_checked()
    tab.page.get_by_role("radio", name="Medium").press("ArrowRight")
    request = exchange(tab, worker, "One", "1")
    assert (request.chat.effort, request.chat.HasField("thinking")) == ("high", False)
    assert not request.tools

    tab.choose("qwen")
    expect(controls).to_have_text(["Think"])
    tab.switch("Think").press("Space")
    chat = exchange(tab, toggleable, "Two", "2").chat
    assert (chat.HasField("thinking"), chat.thinking, chat.effort) == (True, False, "")

    tab.choose("plain")
    expect(controls).to_have_count(0)
    request = exchange(tab, generic, "Three", "3")
    assert said(request) == ["One", "1", "Two", "2", "Three"]
    assert (request.chat.effort, request.chat.HasField("thinking")) == ("", False)


def test_a_reply_streams_stops_fails_and_is_retried_by_keyboard(worker, visit):
    tab = visit()
    expect(tab.message).to_be_focused()
    for key in ("Enter", "a", "Shift+Enter", "b", "Enter"):
        tab.page.keyboard.press(key)
    request = worker.accept()
    assert said(request) == ["a\nb"]

    worker.say(request, tokens=[1], reasoning="Let me see")
    expect(tab.reply.locator(".detail")).to_have_text("Let me see")
    worker.say(request, tokens=[2], content="So far")
    expect(tab.answer).to_have_text("So far")
    expect(tab.reply.locator(".detail")).to_have_count(0)
    expect(tab.message).to_be_focused()

    tab.page.keyboard.press("Escape")
    assert worker.cancels() == request.id
    expect(tab.reply).to_contain_text("So farStopped.")

    tab.button("Retry").press("Enter")
    worker.say(worker.accept(), failure=pb.Failure(kind=pb.FAILURE_KIND_INVALID, message="No good"))
    expect(tab.reply.get_by_role("alert")).to_contain_text("No good")

    tab.button("Retry").press("Enter")
    request = worker.accept()
    assert said(request) == ["a\nb"]
    worker.say(request, tokens=[1], content="Again and again")
    worker.finish(request, pb.FINISH_REASON_REPETITION, cached_tokens=2)
    expect(tab.reply).to_contain_text(re.compile("repeating itself.*2 of 3 cached"))
    expect(tab.page.locator("article")).to_have_count(1)


def test_a_move_is_marked_in_place_and_is_not_copied_even_on_a_lan(
    fakes, worker, coordinator, visit
):
    tab = visit(origin=f"http://{LAN_NAME}:{coordinator.port}")
    assert not tab.page.evaluate("isSecureContext")
    tab.send("Code")
    text = "Intro\n\n```python\nfor word in words:\n\tprint(word)\n```"
    worker.say(worker.accept(), tokens=[1], content=text[:27])
    expect(tab.answer).to_contain_text("for word i")
    spare = fakes.worker("spare", **GPT_OSS)
    worker.die()
    spare.answer(content=text)
    tab.wait_for_end()
    expect(tab.answer.locator(".line")).to_have_text(
        ["for wordmoved to spare in words:", "print(word)"]
    )
    tab.button("Copy code").click()
    assert tab.pasted() == "for word in words:\n\tprint(word)"
    tab.button("Copy reply").click()
    assert tab.pasted() == text


def test_the_tool_loop_keeps_reasoning_and_ends_with_an_answer(worker, site, visit):
    tab = visit()
    tab.switch("Browse").click()
    tab.send("Dig")
    for step in range(MAX_ROUNDS):
        request = make_call(worker, "browser.find", f"Step {step}", pattern="x")
        assert [tool.name for tool in request.tools] == GPT_OSS["builtin_tools"]
    last = worker.answer(content="What I have")
    expect(tab.reply).to_contain_text("What I haveBrowsing reached its limit")
    assert last.tool_choice == pb.TOOL_CHOICE_NONE
    turns = last.chat.messages
    assert [turn.reasoning for turn in turns[1::2]] == [f"Step {n}" for n in range(MAX_ROUNDS)]
    assert all("No page is open" in turn.content for turn in turns[2::2])


def test_markup_never_runs_and_no_image_loads(fakes, site, visit):
    trap = f"{site.url}/trap"
    tags = f'<img src="{trap}" onerror="ran=1"><script>ran=1</script><iframe src="{trap}"></iframe>'
    markdown = f"{tags}\n\n![pic]({trap}) [link](javascript:ran=1) $\\href{{{trap}}}{{x}}$"
    escaped = tags.replace("<", "&lt;")
    url = site.serve("/hostile", article(escaped, escaped))
    worker = fakes.worker("<img src=x>", **GPT_OSS)
    tab = visit()
    tab.switch("Browse").click()
    tab.send(tags)
    make_call(worker, "extract_page", markdown, url=url)
    worker.answer(content=markdown)
    tab.wait_for_end()
    for step in tab.reply.locator(".step > button").all():
        step.click()

    expect(tab.reply.get_by_role("link", name="Image: pic")).to_have_count(2)
    for place in (".answer", ".reasoning", ".hits", ".sources"):
        expect(tab.reply.locator(place)).to_contain_text(tags)
    assert tab.page.locator("#app").locator("script, iframe, img:not(.logo)").count() == 0
    links = tab.reply.locator("[href]").evaluate_all("all => all.map(a => a.getAttribute('href'))")
    assert set(links) == {trap, url}
    assert tab.page.evaluate("window.ran") is None
    assert "/trap" not in [path for path, _ in site.requests]


def test_the_policy_would_stop_a_bug_of_ours(site, visit):
    tab = visit()
    with pytest.raises(Exception, match="TrustedHTML"):
        tab.page.evaluate("document.body.innerHTML = '<b>markup</b>'")
    load = "src => Object.assign(new Image(), { src }).decode().catch(() => 'refused')"
    assert tab.page.evaluate(load, f"{site.url}/trap") == "refused"
    assert "/trap" not in [path for path, _ in site.requests]
    tab.page.close()
    tab.faults.clear()


def test_conversations_persist_across_tabs_and_can_be_deleted(worker, visit):
    tab = visit()
    tab.button("Title and instructions").click()
    tab.page.get_by_label("Instructions", exact=True).fill("Be brief.")
    tab.page.keyboard.press("Escape")
    assert said(exchange(tab, worker, "First", "*Kept*")) == ["Be brief.", "First"]

    other = visit()
    exchange(other, worker, "Second", "Also")
    titles = tab.page.locator(".conversations a")
    expect(titles).to_have_text(["Second", "First"])
    tab.reload()
    expect(tab.answer.locator("em")).to_have_text("Kept")

    tab.button("Delete First").press("Enter")
    expect(titles).to_have_text(["Second"])
    tab.button("Undo").click()
    tab.button("Delete Second").press("Enter")
    expect(other.page.locator(".conversations a")).to_have_text(["First"])
    tab.reload()
    expect(titles).to_have_text(["First"])


def test_export_and_import_carry_a_version_and_overwrite_nothing(worker, visit):
    tab = visit()
    exchange(tab, worker, "Tides", "**High**")
    assert tab.download("Export as Markdown") == "# Tides\n\n## You\n\nTides\n\n## m\n\n**High**\n"
    exported = json.loads(tab.download("Export all conversations"))
    (kept,) = exported["conversations"]
    assert (exported["version"], kept["version"]) == (2, 2)

    others = [kept | {"title": f"Copy {n}", "updated": n} for n in range(6)]
    damaged = [None, kept | {"messages": [{"role": "assistant"}]}, kept | {"version": 3}]
    for content, words in [
        ("not JSON", "is not an export"),
        (json.dumps(exported | {"version": 3}), "from a newer Tutti"),
        (
            json.dumps(exported | {"conversations": [kept, *others, *damaged]}),
            "Imported 6 new conversations. Skipped 3",
        ),
    ]:
        file = {"name": "f.json", "mimeType": "application/json", "buffer": content.encode()}
        tab.page.locator("#import").set_input_files(file)
        expect(tab.page.get_by_role("status")).to_contain_text(words)
    expect(tab.page.locator(".conversations a")).to_have_count(7)
    tab.page.get_by_role("searchbox").fill("copy 4")
    expect(tab.page.locator(".conversations a")).to_have_text(["Copy 4"])

    edited = {"version": "2", "conversations": [kept | {"version": "2", "title": "Édité"}]}
    buffer = json.dumps(exported | edited, ensure_ascii=False).encode("utf-16")
    tab.page.locator("#import").set_input_files(file | {"buffer": buffer})
    tab.page.get_by_role("searchbox").fill("")
    expect(tab.page.get_by_role("link", name="Édité")).to_be_visible()


def test_an_export_of_the_first_release_opens_whole_and_goes_on(worker, visit):
    tab, path = visit(), ROOT / "tests/released/conversations.json"
    tab.page.locator("#import").set_input_files(path)
    tab.page.get_by_role("link", name="Highest tide?").click()
    first = tab.page.locator("article").first
    expect(first.locator(".call > button b")).to_have_text(["Searched", "Opened"])
    expect(first.locator(".answer strong")).to_have_text("16 m")
    expect(first.locator(".answer a")).to_have_attribute("href", re.compile("/fundy$"))
    expect(first.locator(".stats")).to_contain_text("node → spare")
    expect(tab.reply.get_by_role("alert")).to_contain_text("No good")
    (now,) = json.loads(tab.download("Export all conversations"))["conversations"]
    places = [(message.pop("id"), message.pop("parent")) for message in now["messages"]]
    assert places == [("m0", None), ("m1", "m0"), ("m2", "m1"), ("m3", "m2")]
    assert now == json.loads(path.read_text())["conversations"][0] | {"version": 2, "current": None}

    tab.send("Again")
    request = make_call(worker, "browser.open", cursor=0)
    assert said(request)[:2] == ["Be brief.", "Highest tide?"]
    assert "sixteen metres" in said(request)[5]
    assert said(worker.answer())[-1].startswith("[2] tides")


def test_turning_browsing_off_stops_a_reply(worker, visit):
    tab = visit()
    tab.switch("Browse").click()
    tab.send("Dig")
    request = worker.accept()
    tab.switch("Browse").click()
    assert worker.cancels() == request.id
    expect(tab.reply).to_contain_text("Stopped.")


def test_it_fits_a_phone_in_either_theme(worker, visit):
    tab = visit()
    tab.page.set_viewport_size({"width": 340, "height": 640})
    wide = "w" * 200
    exchange(tab, worker, wide, f"{wide}\n\n|a|b|\n|-|-|\n|{wide}|c|\n\n```\n{wide}\n```")
    expect(tab.answer.locator("table")).to_be_visible()
    overflow = "all => all.map(each => each.scrollWidth - each.clientWidth)"
    assert tab.page.locator("html, .scroller").evaluate_all(overflow) == [0, 0]

    tab.page.emulate_media(color_scheme="dark")
    root = tab.page.locator("html")
    expect(root).to_have_css("background-color", "rgb(21, 23, 24)")
    tab.button("Menu").click()
    tab.button("Theme: system").click()
    tab.page.get_by_role("link", name="Cluster").click()
    expect(tab.page.get_by_role("navigation", name="Main")).to_be_hidden()
    tab.page.reload()
    expect(tab.page.locator(".node")).to_be_visible()
    expect(root).to_have_css("background-color", "rgb(253, 253, 252)")
    assert tab.page.locator("html, .page").evaluate_all(overflow) == [0, 0]
