"""The cluster's overview, with real nodes that are short of slots, memory and files."""

import re
import shutil
import threading

import pytest
from playwright.sync_api import expect

from tests.coordinator.dashboard.managing import (
    ADMIN_KEY,
    KEY,
    Chat,
    cancel_buttons,
    expect_focus_in,
    sign_in,
)
from tests.support.fake_hub import local_hub
from tests.support.models import small_model
from tests.support.processes import TIMEOUT, Coordinator, Node

ENDLESS = "h-zeros-are-no-loop"  # without the loop guard, it runs until the context is full
FLAGS = ("--slots", 1, "--context", 32768)


@pytest.fixture(scope="module")
def coordinator():
    flags = ("--api-key", KEY, "--admin-key", ADMIN_KEY, "--queue-timeout", TIMEOUT)
    with Coordinator(*flags, key=ADMIN_KEY) as started:
        yield started


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    for name in ("other", "deleted"):
        shutil.copy(small_model(), folder / f"{name}.gguf")
        (folder / f"{name}.toml").write_text(f'weights.llamacpp = "./{name}.gguf"')
    return folder


@pytest.fixture(scope="module")
def box(coordinator, cards):
    """Its memory holds one of its models."""
    flags = (*FLAGS, "--cards", cards, "--memory", "500MB")
    with Node("box", "llamacpp", {"m": small_model()}, coordinator.address, *flags) as node:
        coordinator.wait_for_node(node, "m")
        yield node


def test_only_the_admin_sees_the_path_of_a_deleted_file(box, cards, visit):
    (cards / "deleted.gguf").unlink()
    user = sign_in(visit(), KEY)
    user.choose("deleted")
    user.send("Hello")
    expect(user.reply.get_by_role("alert")).to_contain_text("its files cannot be used")
    assert cards.name not in user.page.content()
    user.page.get_by_role("link", name="Cluster").click()
    expect(user.page.locator(".models .problem")).to_contain_text("its files cannot be used")
    assert cards.name not in user.page.content()
    admin = sign_in(visit("/#/cluster"), ADMIN_KEY)
    expect(admin.page.locator(".models .problem")).to_contain_text(str(cards / "deleted.gguf"))


def test_a_load_names_the_model_that_makes_room(coordinator, box, visit):
    tab = sign_in(visit("/#/cluster"), ADMIN_KEY)
    for model, displaced in (("other", "m"), ("m", "other")):
        tab.button(f"Load {model} on box").click()
        expect(tab.page.get_by_role("dialog")).to_contain_text(f"this unloads {displaced}.")
        tab.button("Unload and load").click()
        expect(tab.button(f"Unload {model} on box")).to_be_focused()
        expect(tab.button(f"Load {displaced} on box")).to_be_enabled()


def test_a_troubled_cluster_shows_what_it_does(coordinator, box, visit, monkeypatch, tmp_path):
    """Last, since it leaves no node."""
    tab = sign_in(visit("/#/cluster"), ADMIN_KEY)
    resume = threading.Event()

    class Held(list):
        def append(self, _):
            assert resume.wait(TIMEOUT)

    history = [{"role": "user", "content": "word " * 1500}]
    assert Chat(coordinator, messages=history).status() == 200
    with local_hub(monkeypatch, tmp_path) as hub:
        hub.repos["owner/m"], hub.sent = {"m-F16.gguf": small_model().read_bytes()}, Held()
        with Node("mini", "llamacpp", {"m": "owner/m"}, coordinator.address, *FLAGS) as mini:
            card = tab.page.get_by_role("region", name="mini")
            expect(card).to_contain_text(re.compile("Downloading.*mPulling"))
            resume.set()
            coordinator.wait_for_node(mini, "m")

            # Whichever way they are routed, two slots leave at least one of three waiting.
            history += [
                {"role": "assistant", "content": "Hi"},
                {"role": "user", "content": ENDLESS},
            ]
            chats = [Chat(coordinator, messages=history, loop_guard=False) for _ in range(3)]
            tab.page.wait_for_function("""() => {
                const texts = (s) => [...document.querySelectorAll(s)].map((e) => e.textContent);
                const count = (p) => texts(".requests .status").filter((t) => t === p).length;
                const [running, queued] = texts(".totals dd").map(Number);
                return queued && running + queued === 3
                    && count("answering") === running && count("queued") === queued;
            }""")
    expect(card).to_have_count(0)

    tab.button("Unload m on box").press("Enter")
    expect(tab.page.locator(".models .unloading")).to_contain_text(
        "Unloading · finishing 1 request"
    )
    expect(tab.button("Unload m on box")).to_be_focused()

    box.kill()
    expect(tab.page.get_by_text("No node is connected")).to_be_visible()
    for left in (2, 1, 0):
        cancel_buttons(tab).first.click()
        expect(cancel_buttons(tab)).to_have_count(left)
        expect_focus_in(tab.page.locator(".page"))
    assert [chat.status() for chat in chats] == [410] * 3
