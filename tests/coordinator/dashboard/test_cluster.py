import re
import signal

import pytest
from playwright.sync_api import expect

from tests.coordinator.dashboard.managing import (
    ADMIN_KEY,
    GB,
    KEY,
    MARKUP,
    Chat,
    cancel_buttons,
    expect_focus_in,
    sign_in,
)
from tests.support.fake_worker import BackgroundWorkers, offer
from tests.support.processes import Coordinator
from tutti_proto import cluster_pb2 as wire

LIMITED_KEY = "limited-key"


@pytest.fixture(scope="module")
def coordinator():
    keys = ("--api-key", KEY, "--api-key", f"{LIMITED_KEY}:2", "--admin-key", ADMIN_KEY)
    with Coordinator(*keys, key=ADMIN_KEY) as started:
        yield started


def test_signing_in_with_a_key(fakes, visit):
    worker = fakes.worker("node")
    tab = visit()
    for wrong in ("wrong", "ключ"):
        expect(sign_in(tab, wrong).page.get_by_role("alert")).to_contain_text("not right")
    sign_in(tab, f" {KEY} ").send("Hello")
    worker.answer(content="**Hi**")
    expect(tab.answer.locator("strong")).to_have_text("Hi")
    assert KEY not in tab.page.evaluate("JSON.stringify(localStorage) + location + document.cookie")

    tab.page.reload()
    tab.page.get_by_role("link", name="Cluster").click()
    expect(tab.page.locator(".page")).to_contain_text("Sign in with the admin key")
    expect(tab.button("Drain node")).to_have_count(0)

    tab.button("Sign out").click()
    tab.page.get_by_label("Remember").check()
    expect(sign_in(tab, ADMIN_KEY).button("Drain node")).to_be_visible()
    expect(visit().message).to_be_visible()


def test_the_empty_page_leads_to_a_first_model(coordinator, fakes, visit):
    tab = sign_in(visit(), ADMIN_KEY)
    expect(tab.page.locator(".command")).to_have_text(f"runner --join {coordinator.address}")

    absent = wire.OFFER_STATE_ABSENT
    catalog = [offer("small", state=absent), offer("huge", state=absent, fits=False)]
    node = fakes.node(
        "rack/1", device="Some GPU", memory_total=24 * GB, memory_free=20 * GB, catalog=catalog
    )
    tab.page.get_by_role("link", name="Choose one to pull").click()
    card = tab.page.get_by_role("region", name="rack/1")
    expect(card).to_contain_text(re.compile(r"Some GPU.*4\.0 GB of 24\.0 GB.*hugedoes not fit"))
    expect(tab.button("Pull huge on rack/1")).to_have_count(0)

    tab.button("Pull small on rack/1").click()
    node.send_result(node.commands(), error="the disk is full")
    expect(tab.page.get_by_role("status")).to_contain_text("the disk is full")
    tab.button("Pull small on rack/1").click()
    command = node.commands()
    assert command.pull == "small"
    pulling = {"state": wire.OFFER_STATE_PULLING, "pulled_bytes": GB, "pull_total_bytes": 4 * GB}
    node.state.catalog[0].CopyFrom(offer("small", **pulling))
    node.send_result(command)
    expect(card.get_by_label("Pulling small")).to_have_js_property("value", 0.25)


def test_requests_show_without_their_text_are_charted_and_can_be_cancelled(fakes, visit):
    worker = fakes.worker("node")
    chat = sign_in(visit(), KEY)
    admin = sign_in(visit("/#/cluster"), ADMIN_KEY)
    expect(admin.page.get_by_text("No request is running")).to_be_visible()
    chat.send("A private question")
    request = worker.accept()
    worker.say(request, tokens=[1] * 70, reasoning="A private thought")

    cells = admin.page.locator(".requests tbody td")
    expect(cells).to_contain_text(["reasoning", "m", "node", "3", "70"])
    assert "private" not in admin.page.locator("main").inner_html()
    expect(admin.page.locator(".chart .bars")).to_be_attached()
    # The tokens may only be in the next sample.
    expect(admin.page.locator(".chart .line")).to_have_attribute("d", re.compile(r",\d\d?\."))
    heights = re.findall(r",([\d.]+)", admin.page.locator(".chart .line").get_attribute("d"))
    assert min(map(float, heights)) < 100

    cells.get_by_role("button", name="Cancel").click()
    assert worker.cancels() == request.id
    expect(chat.reply.get_by_role("alert")).to_contain_text("cancel")


def test_a_lost_coordinator_is_reported_and_the_reply_is_kept(visit):
    with Coordinator() as doomed:
        fakes = BackgroundWorkers(doomed).__enter__()
        worker = fakes.worker("node")
        tab = visit(origin=doomed.url)
        tab.send("Hello")
        worker.say(worker.accept(), tokens=[1], content="Half")
        expect(tab.answer).to_have_text("Half")
        doomed.kill()
    expect(tab.reply).to_contain_text("HalfThe connection to the coordinator was lost.")
    expect(tab.page.locator(".banner")).to_contain_text("cannot be reached")
    with Coordinator(port=doomed.port):
        expect(tab.page.locator(".banner")).to_have_count(0)
        expect(tab.message).to_have_attribute("placeholder", re.compile("No node has m now"))


def test_only_the_pages_own_files_are_public(coordinator):
    def get(path, **headers):
        return coordinator.http.get(path, headers={"Authorization": "none", **headers})

    page = get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert get("/", **{"If-None-Match": page.headers["etag"]}).status_code == 304
    assert get("/static/%2e%2e/routes.py").status_code == 404
    for path in ("/api/browser/tools", "/api/browser/call", "/api/dashboard/markdown"):
        assert get(path).status_code == 401
    bad = coordinator.http.post("/api/browser/call", json={"name": "x", "visits": [{"kind": "?"}]})
    assert "visits[0].kind" in bad.json()["error"]["message"]


def test_a_load_shows_its_progress_and_engine_and_an_older_node_a_warning(fakes, visit):
    progress = {"load_stage": "reading weights", "load_fraction": 0.25}
    loading = offer(state="OFFER_STATE_LOADING", engine="llamacpp", **progress)
    fakes.node("mini", engine="mlx", offers=[loading])
    tab = sign_in(visit(), KEY)
    tab.send("Hello")
    expect(tab.reply).to_contain_text("Loading m: reading weights 25%")
    tab.page.keyboard.press("Escape")
    tab.page.get_by_role("link", name="Cluster").click()
    expect(tab.page.locator(".models")).to_contain_text("Loading · reading weights 25% · llama.cpp")
    expect(tab.page.get_by_role("progressbar", name="Loading m")).to_have_js_property("value", 0.25)
    expect(tab.page.locator(".warnings")).to_contain_text("mini ignores the cache salt")


def test_a_double_click_cancels_one_request_even_at_the_keys_limit(coordinator, fakes, visit):
    worker = fakes.worker("node")
    started = [(Chat(coordinator, LIMITED_KEY), worker.accept()) for _ in range(2)]
    (first, first_request), (second, second_request) = started
    assert Chat(coordinator, LIMITED_KEY).status() == 429

    tab = sign_in(visit("/#/cluster"), LIMITED_KEY)
    # The second click comes once the next row has moved under the pointer.
    cancel_buttons(tab).first.click()
    expect(cancel_buttons(tab)).to_have_count(1)
    tab.page.mouse.down(click_count=2)
    tab.page.mouse.up(click_count=2)
    expect_focus_in(tab.page.locator(".requests tbody tr"))
    tab.page.keyboard.press("Enter")
    assert (first.status(), worker.cancels()) == (410, first_request.id)
    worker.say(second_request, tokens=[1], content="Still here")
    expect(tab.page.locator(".requests tbody")).to_contain_text("answering")

    tab.page.keyboard.press("Tab")
    tab.page.keyboard.press("Enter")
    assert (second.status(), worker.cancels()) == (410, second_request.id)
    expect(tab.page.get_by_role("heading", name="Requests")).to_be_focused()


def test_a_double_click_pulls_one_model_and_a_pull_can_be_stopped(fakes, visit):
    absent = [offer(name, state="OFFER_STATE_ABSENT") for name in (MARKUP, "next")]
    node = fakes.node("mini", catalog=absent, offers=[offer()])
    tab = sign_in(visit("/#/cluster"), ADMIN_KEY)
    card, stop = tab.page.get_by_role("region"), tab.button(f"Stop the pull of {MARKUP} on mini")
    tab.button("2 models to pull").click()
    tab.button(f"Pull {MARKUP} on mini").click()
    command = node.commands()
    assert command.pull == MARKUP
    node.state.catalog[0].state = wire.OFFER_STATE_PULLING
    node.send_result(command)
    expect(stop).to_be_visible()
    tab.page.mouse.down(click_count=2)
    tab.page.mouse.up(click_count=2)
    expect(card.locator(".status")).to_have_text("Downloading")
    expect(stop).to_be_enabled()
    expect_focus_in(card)

    stop.press("Enter")
    command = node.commands()
    assert command.stop_pull == MARKUP
    node.state.catalog[0].state = wire.OFFER_STATE_ABSENT
    node.send_result(command)
    expect(tab.button(f"Pull {MARKUP} on mini")).to_be_visible()
    expect_focus_in(card)
    expect(card.locator("img")).to_have_count(0)


@pytest.mark.parametrize(
    ("displaces", "warning"),
    [(["a", MARKUP], f"this unloads a and {MARKUP}."), ([], f"this may unload {MARKUP} or a.")],
    ids=["named by the node", "on a node of the first release"],
)
def test_a_load_that_unloads_others_asks_first(fakes, visit, displaces, warning):
    big = offer("big", memory_need=6 * GB, displaces=displaces)
    small = offer("small", memory_need=GB)
    node = fakes.node("mini", memory_total=8 * GB, memory_free=2 * GB, offers=[big, small])
    for model in ("a", MARKUP):
        fakes.worker("mini", model)
    tab = sign_in(visit("/#/cluster"), ADMIN_KEY)
    load, dialog = tab.button("Load big on mini"), tab.page.get_by_role("dialog")
    for refusal in ("Escape", "Enter"):
        expect(load).to_be_enabled()
        load.press("Enter")
        expect(dialog).to_contain_text(f"6.0 GB, and 2.0 GB is free. To make room, {warning}")
        tab.page.keyboard.press(refusal)
        expect(load).to_be_focused()

    tab.button("Load small on mini").click()
    assert node.commands().load == "small"
    load.dblclick(delay=50)
    tab.button("Unload and load").click()
    assert node.commands().load == "big"
    node.state.offers[0].state = wire.OFFER_STATE_LOADING
    node.report()
    expect(tab.page.locator(".models .loading")).to_contain_text("bigLoading")
    expect(load).to_be_focused()


def test_a_stopped_coordinator_leaves_a_gap_in_the_chart(coordinator, fakes, visit):
    fakes.node("mini")
    tab = sign_in(visit("/#/cluster"), ADMIN_KEY)
    speed, line = tab.page.locator(".chart strong").first, tab.page.locator(".chart .line")
    expect(line).to_have_attribute("d", re.compile("L"))
    coordinator.signal_all(signal.SIGSTOP)
    try:
        expect(speed).to_have_text("–")
    finally:
        coordinator.signal_all(signal.SIGCONT)
    expect(speed).to_have_text("0")
    *_, before, after = (
        [float(x) for x in re.findall(r"([\d.]+),", run)]
        for run in line.get_attribute("d").split("M")[1:]
    )
    assert after[0] - before[-1] > 100 * 5 / 120
