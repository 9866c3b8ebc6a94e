"""The whole stack: Chromium, a coordinator, and nodes that run a scripted gpt-oss."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.scripted import build
from tests.support.fake_site import article
from tests.support.models import LONG, scripted_model
from tests.support.processes import Node, wait_for

MODEL = "gpt-oss-20b"
WRITING = ("reasoning", "answering")


def script(cue, thought, *, answer=None, call=None, **arguments):
    channel = "analysis" if call and "." in call else "commentary"
    rest = f"final<|message|>{answer}<|return|>"
    if call:
        recipient = call if "." in call else f"functions.{call}"
        rest = f"{channel} to={recipient}<|message|>{json.dumps(arguments)}<|call|>"
    say = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>{rest}"
    return {"id": cue, "format": "harmony", "say": say}


@pytest.fixture(scope="module")
def nodes(coordinator, site, tmp_path_factory):
    """Each step is cued by the end of the last result, so no answer comes unless all were true."""
    url = site.serve("/fundy", article("Bay of Fundy", "Its range is sixteen metres"))
    site.finds((url, "Bay of Fundy", "The highest on Earth"))
    site.serve(
        "/long", article("Tides", *(f"Tide {n} rises, 潮 {n * n} falls." for n in range(900)))
    )
    scripts = [
        script("Read it all", "A long one.", call="extract_page", url=f"{site.url}/long"),
        script(' what you have."}', "It was cut.", answer="They rise."),
        script("Highest tide?", "I will search.", call="web_search", query="tides"),
        script(' on Earth"}]}', "One hit.", call="open_url", url=url),
        script('/html"}', "It is a page.", call="extract_page", url=url),
        script(' sixteen metres"}', "Found it.", answer="It is **16 m**."),
        script("Natively?", "My own tools.", call="browser.search", query="range"),
        script(" highest on Earth", "Open that.", call="browser.open", id=0),
        script(" sixteen metres", "Look closer.", call="browser.find", pattern="kraken"),
        script(" `kraken`", "Enough.", answer="Sixteen【1†L3】."),
    ]
    folder = tmp_path_factory.mktemp("scripted") / "harmony"
    build.build(scripts, "harmony", folder)
    long = {"long": scripted_model("harmony", "llamacpp", LONG)}
    small = ("--context", 4096, "--slots", 1)
    with (
        Node("a", "llamacpp", {MODEL: f"{folder}.gguf"} | long, coordinator.address, *small) as a,
        Node("b", "llamacpp", long, coordinator.address, *small) as b,
    ):
        coordinator.wait_for_node(a, MODEL, "long")
        coordinator.wait_for_node(b, "long")
        yield {"a": a, "b": b}


def test_search_open_extract_and_answer(nodes, site, visit):
    tab = visit()
    tab.choose(MODEL)
    tab.switch("Browse").click()
    tab.send("Highest tide?")
    tab.wait_for_end()

    expect(tab.answer.locator("strong")).to_have_text("16 m")
    steps = tab.reply.locator(".call > button")
    page = f"{site.host}/fundy"
    expect(steps).to_have_text(["Searchedtides1 result", f"Opened{page}", f"Read{page}"])
    source = tab.reply.get_by_label("Sources").get_by_role("link")
    expect(source).to_have_attribute("href", f"http://{page}")
    expect(tab.reply.locator(".stats")).to_contain_text(re.compile(r"^a[\d.,]+ tok/s.* cached"))

    steps.last.click()
    expect(tab.reply.locator(".exchange")).to_contain_text("Its range is sixteen metres")
    tab.reply.locator(".reasoning > button").first.click()
    expect(tab.reply.locator(".reasoning .detail")).to_have_text("I will search.")


def test_native_calls_work_and_their_citations_are_links(nodes, site, visit):
    tab = visit()
    tab.choose(MODEL)
    tab.switch("Browse").click()
    tab.send("Natively?")
    tab.wait_for_end()
    expect(tab.reply.locator(".call > button b")).to_have_text(["Searched", "Opened", "Looked for"])
    expect(tab.answer.get_by_role("link")).to_have_attribute("href", f"{site.url}/fundy")
    tab.button("Copy reply").click()
    assert tab.pasted() == f"Sixteen ([127.0.0.1](<{site.url}/fundy>))."


def test_a_page_is_cut_to_the_room_in_the_context(nodes, visit):
    tab = visit()
    tab.choose(MODEL)
    tab.switch("Browse").click()
    tab.send("Read it all")
    tab.wait_for_end()
    expect(tab.answer).to_have_text("They rise.")
    expect(tab.reply.locator(".call > button")).to_contain_text("cut to fit")
    assert 2048 < int(tab.page.get_by_role("meter").get_attribute("aria-valuenow")) < 3600
    tab.send("Thanks")
    expect(tab.answer).to_have_text("Unscripted answer.")


def test_browsing_is_off_until_it_is_turned_on(nodes, site, visit):
    tab, before = visit(), len(site.requests)
    tab.choose(MODEL)
    expect(tab.switch("Browse")).not_to_be_checked()
    tab.send("Natively?")
    tab.wait_for_end()
    expect(tab.answer).to_have_text("Unscripted answer.")
    expect(tab.reply.locator(".call")).to_have_count(0)
    assert len(site.requests) == before


def test_a_node_is_unloaded_loaded_and_drained(nodes, coordinator, visit):
    tab = visit("/#/cluster")
    card = tab.page.get_by_role("region", name="b", exact=True)
    expect(card).to_contain_text("llama.cpp")
    tab.button("Unload long on b").click()
    expect(card).to_contain_text("No model loaded")
    tab.button("Load long on b").click()
    expect(card).to_contain_text("Serving")
    tab.button("Drain b").click()
    expect(card).to_contain_text("Drained")
    tab.button("Resume b").click()
    expect(card).to_contain_text("Serving")
    wait_for(lambda: coordinator.nodes()["b"]["workers"][0]["state"] == "serving")


def test_a_node_dies_and_its_reply_goes_on(nodes, coordinator, visit):
    """Last, since it leaves one node."""

    def kill_the_writer():
        def writing():
            requests = coordinator.http.get("/api/requests").json()["requests"]
            return next((each["node"] for each in requests if each["phase"] in WRITING), None)

        nodes[name := wait_for(writing, "the first tokens")].kill()
        return name

    tab = visit()
    tab.choose("long")
    with ThreadPoolExecutor() as pool:
        killing = pool.submit(kill_the_writer)
        tab.send(LONG[0]["id"])
    (survivor,) = set(nodes) - {dead := killing.result()}
    tab.wait_for_end()

    mark = f"moved to {survivor}"
    expect(tab.reply.locator(".moved")).to_have_text(mark)
    expect(tab.reply.locator(".stats")).to_contain_text(f"{dead} → {survivor}")
    tab.reply.locator(".reasoning > button").click()
    expect(tab.reply.locator(".blocks > p")).to_have_count(2)
    expect(tab.reply.locator(".unformatted")).to_have_count(0)
    shown = [text.replace(mark, "") for text in tab.reply.locator(".blocks").all_text_contents()]
    assert shown == [LONG[0]["expect"]["reasoning"], LONG[0]["expect"]["content"]]

    tab.page.get_by_role("link", name="Cluster").click()
    expect(tab.page.locator(".departed")).to_contain_text(f"{dead} left")
