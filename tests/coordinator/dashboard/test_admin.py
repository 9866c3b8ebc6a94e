"""The pages for keys, usage and the models on disk."""

import csv
import io
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.coordinator.dashboard.chromium import PHONE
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
from tests.support.fake_worker import offer
from tests.support.processes import BIN, Coordinator
from tutti_proto import cluster_pb2 as wire


@pytest.fixture(scope="module")
def coordinator():
    with Coordinator("--api-key", KEY, "--admin-key", ADMIN_KEY, key=ADMIN_KEY) as started:
        yield started


def status_with(coordinator, key):
    headers = {"Authorization": f"Bearer {key}"}
    return coordinator.http.get("/v1/models", headers=headers).status_code


def add_key(coordinator, name, **limits):
    return coordinator.http.post("/api/keys", json={"name": name, **limits}).json()["key"]


def type_keys(tab, *keys):
    for key in keys:
        tab.page.keyboard.press(key)


def test_a_key_is_added_edited_replaced_and_revoked_by_keyboard(coordinator, visit):
    tab = sign_in(visit("/#/cluster/keys"), ADMIN_KEY)
    page, dialog = tab.page, tab.page.get_by_role("dialog")
    row, secret = page.locator(".keys tr", has_text=MARKUP), page.locator(".secret code")
    tab.button("Add key").press("Enter")
    expect(dialog.get_by_label("Name")).to_be_focused()
    page.keyboard.type("(admin)\n")
    expect(dialog.get_by_role("alert")).to_contain_text("name")
    dialog.get_by_label("Name").fill(f" {MARKUP} ")
    for text in ("30", "qwen* , gemma*,"):
        page.keyboard.press("Tab")
        page.keyboard.type(text)
    page.keyboard.press("Enter")
    expect(tab.button("Copy key")).to_be_focused()
    expect(page.locator(".new-key")).to_contain_text("No model matches 'qwen*'")
    expect(row.locator("td")).to_contain_text([MARKUP, "30", "qwen*, gemma*", "Default"])
    expect(page.locator("main img")).to_have_count(0)
    assert status_with(coordinator, first := secret.inner_text()) == 200
    type_keys(tab, "Tab", "Enter")
    expect(page.get_by_role("heading", name="Named keys")).to_be_focused()
    assert first not in page.content() + page.evaluate(
        "JSON.stringify([localStorage, sessionStorage])"
    )

    tab.button(f"Edit {MARKUP}").press("Enter")
    expect(dialog.get_by_label("Models")).to_have_value("qwen*, gemma*")
    dialog.get_by_label("Reasoning field").select_option("reasoning")
    for label in ("Requests a minute", "Models"):
        dialog.get_by_label(label).fill("")
    page.keyboard.press("Enter")
    expect(row.locator("td")).to_contain_text(["No limit", "All", "reasoning"])
    expect(tab.button(f"Edit {MARKUP}")).to_be_focused()

    type_keys(tab, "Tab", "Enter")
    expect(dialog).to_contain_text(f"Replace {MARKUP}?")
    type_keys(tab, "Tab", "Enter")
    second = secret.inner_text()
    assert [status_with(coordinator, key) for key in (first, second)] == [401, 200]
    page.get_by_role("link", name="Usage").click()
    page.get_by_role("link", name="Keys").click()
    expect(row).to_be_visible()
    expect(secret).to_have_count(0)

    tab.button(f"Revoke {MARKUP}").press("Enter")
    expect(dialog).to_contain_text(f"Revoke {MARKUP}?")
    type_keys(tab, "Tab", "Enter")
    expect(row).to_have_count(0)
    assert status_with(coordinator, second) == 401
    expect_focus_in(page.locator(".page"))


def test_a_double_click_revokes_one_key(coordinator, visit):
    keys = [add_key(coordinator, name) for name in ("one", "two")]
    tab = sign_in(visit("/#/cluster/keys"), ADMIN_KEY)
    tab.button("Revoke one").dblclick(delay=50)
    tab.button("Revoke").dblclick(delay=50)
    expect(tab.button("Revoke one")).to_have_count(0)
    expect_focus_in(tab.page.locator(".keys tr", has_text="two"))
    expect(tab.page.get_by_role("dialog")).to_have_count(0)
    expect(tab.page.get_by_role("status")).to_be_empty()
    assert [status_with(coordinator, key) for key in keys] == [401, 200]


def test_the_first_key_of_a_keyless_server_signs_the_page_in(visit):
    with Coordinator() as keyless:
        tab = visit("/#/cluster/keys", keyless.url)
        tab.button("Add key").click()
        expect(tab.page.get_by_role("dialog")).to_contain_text("every client needs a key")
        tab.page.keyboard.type("alice\n")
        expect(tab.button("Copy admin key")).to_be_visible()
        keys = ["none", *tab.page.locator(".secret code").all_inner_texts()]
        assert [status_with(keyless, key) for key in keys] == [401, 200, 200]
        tab.page.reload()
        expect(tab.button("Revoke alice")).to_be_visible()


def test_usage_is_grouped_and_saved_as_the_commands_csv(coordinator, fakes, visit):
    formula = '=HYPERLINK("x"),é;+1'
    workers = {model: fakes.worker("node", model) for model in "mn"}
    key = add_key(coordinator, formula)
    for caller, model in ((key, "m"), (key, "m"), (key, "n"), (KEY, "m")):
        chat = Chat(coordinator, caller, model=model)
        workers[model].answer()
        assert chat.status() == 200

    tab = sign_in(visit("/#/cluster/usage"), ADMIN_KEY)
    rows = tab.page.locator(".usage tbody tr")
    expect(rows).to_have_count(3)
    today = re.compile(r"\d{4}-\d\d-\d\d")
    expect(rows.first.locator("td")).to_have_text([today, formula, "m", "2", "6", "0", "2", "8"])
    expect(tab.page.locator(".totals dd")).to_have_text(["4", "12", "0", "4", "16"])
    saved = tab.download("Download CSV")
    assert "'=HYPERLINK(\"x\"),é;'+1" in [row["key"] for row in csv.DictReader(io.StringIO(saved))]
    command = [BIN / "runner", "usage", "--csv", "--url", coordinator.url, "--key", ADMIN_KEY]
    assert saved == subprocess.check_output(command, text=True)

    for group in ("Day", "Model"):
        tab.page.get_by_role("checkbox", name=group).press("Space")
    expect(rows.first.locator("td")).to_have_text([formula, "3", "9", "0", "3", "12"])
    expect(tab.page.get_by_role("checkbox", name="Key")).to_be_disabled()
    tab.page.get_by_label("To", exact=True).fill("2020-01-01")
    expect(tab.page.get_by_role("alert")).to_contain_text("is after")
    tab.page.get_by_label("From").fill("")
    expect(tab.page.get_by_text("No requests were counted")).to_be_visible()

    user = sign_in(visit("/#/cluster/keys"), KEY).page
    expect(user.locator(".page")).to_have_text("Sign in with the admin key to see this page.")
    expect(user.locator(".tabs a")).to_have_text(["Overview", "Usage"])
    user.get_by_role("link", name="Usage").click()
    expect(user.locator(".usage tbody tr")).to_have_text([re.compile(r"\(key \w+\)m1")])


def test_the_models_on_disk_are_listed_and_loaded(fakes, visit):
    llama = offer("llama3.2:3b", program="Ollama", engine="llamacpp")
    llama.model.MergeFrom(wire.ModelInfo(size_bytes=2 * GB, quantization="Q4_K_M", modified=10**9))
    node = fakes.node("box", offers=[llama], catalog=[offer("far", state="OFFER_STATE_ABSENT")])
    tab = sign_in(visit("/#/cluster"), ADMIN_KEY)
    tab.page.get_by_role("link", name="Models").click()
    expect(tab.page.locator(".part > header")).to_contain_text("1 model · 2.0 GB")
    cells = ["llama3.2:3b from Ollama", "box", "2.0 GB", "llama.cpp · Q4_K_M", "2001-09-09"]
    expect(tab.page.locator(".disk tbody td")).to_have_text([*cells, "On disk", "Load"])

    tab.button("Load llama3.2:3b on box").press("Enter")
    command = node.commands()
    node.state.offers[0].MergeFrom(wire.Offer(state="OFFER_STATE_LOADING", load_fraction=0.5))
    node.report()
    expect(tab.page.get_by_role("progressbar")).to_have_js_property("value", 0.5)
    fakes.worker("box", command.load)
    node.state.offers[0].state = wire.OFFER_STATE_LOADED
    node.send_result(command)
    expect(tab.button("Unload llama3.2:3b on box")).to_be_focused()


def test_every_page_fits_a_phone(coordinator, fakes, visit):
    long = "w" * 60
    fakes.node(long, offers=[offer(long, error=f"/{long}/{long}")])
    worker = fakes.worker(long, long)
    key = add_key(coordinator, long, models=[long])
    done = Chat(coordinator, key, model=long)
    worker.answer()
    assert done.status() == 200
    running = Chat(coordinator, key, model=long)

    tab = sign_in(visit("/#/cluster", **PHONE), ADMIN_KEY)
    overflowing = """[...document.querySelectorAll(".cluster *")]
        .filter((each) => each.getBoundingClientRect().right > 360).map((each) => each.tagName)"""
    for title, table in [
        ("Models", ".disk"),
        ("Usage", ".usage"),
        ("Keys", ".keys"),
        ("Overview", ".requests"),
    ]:
        tab.page.get_by_role("link", name=title).tap()
        expect(tab.page.locator(table)).to_contain_text(long)
        assert tab.page.evaluate(overflowing) == []
    cancel_buttons(tab).tap()
    assert running.status() == 410
